"""Routes and inhibitions, by amtool and a real Alertmanager."""

import json
import subprocess
from urllib.request import Request, urlopen

import pytest
import yaml

from deploy import monitoring, tools
from deploy.generate import ALERTMANAGER, RULES
from stepfleet.testing import wait_until


def amtool(*arguments):
    return subprocess.check_output([tools.program("amtool"), *arguments], text=True).strip()


def receivers(alert, rules):
    rule = next(
        rule for group in yaml.safe_load(rules)["groups"] for rule in group["rules"] if rule.get("alert") == alert
    )
    labels = [f"alertname={alert}", f"severity={rule['labels']['severity']}"]
    return amtool("config", "routes", "test", f"--config.file={ALERTMANAGER}", *labels)


def test_the_configuration_is_valid():
    assert "SUCCESS" in amtool("check-config", ALERTMANAGER)


@pytest.mark.parametrize(
    ("alert", "expected"),
    [
        ("LoopRateHigh", "pagerduty,slack"),
        ("BreakerTripsSustained", "pagerduty,slack"),
        ("BreakerTripped", "slack"),
        ("RecoveryRateLow", "slack"),
        ("Watchdog", "webhook"),
    ],
)
def test_only_critical_alerts_page(alert, expected):
    assert receivers(f"Stepfleet{alert}", RULES.read_text()) == expected


def test_the_switch_pages_on_a_single_trip():
    switched = RULES.read_text().replace("info  # To page on each trip", "critical  #")
    assert receivers("StepfleetBreakerTripped", switched) == "pagerduty,slack"


def test_a_cause_silences_its_own_symptoms_and_no_others(tmp_path):
    def alert(name, **labels):
        return {"alertname": f"Stepfleet{name}", "namespace": "prod", **labels}

    heard = [
        alert("LoopRateHigh", agent="loops"),
        alert("BreakerTripsSustained", agent="loops", reason="repeated_error", looping="false"),
        alert("BudgetStopRateHigh", agent="loops", namespace="staging"),
        alert("BudgetStopRateHigh", agent="tight"),
        alert("SpendRateHigh", agent="tight"),
        alert("BreakerTripped", agent="tight", reason="step_budget", looping="true"),
        alert("ModelAccountHeld", model="unpaid"),
        alert("ModelBreakerOpen", model="down"),
        alert("ProviderErrorRateHigh", model="flaky"),
        alert("NoWorkers", agent="alone"),
        alert("BacklogOld", agent="tight"),
        alert("RedisMemoryHigh", server="a", severity="critical"),
        alert("RedisMemoryHigh", server="b", severity="warning"),
    ]
    silenced = [
        alert("BudgetStopRateHigh", agent="loops"),
        alert("SpendRateHigh", agent="loops"),
        alert("RecoveryRateLow", agent="loops"),
        alert("BreakerTripsSustained", agent="loops", reason="cost_budget", looping="true"),
        alert("BreakerTripped", agent="loops", reason="loop_detected", looping="true"),
        alert("BreakerTripped", agent="loops", reason="repeated_error", looping="false"),
        alert("BreakerTripsSustained", agent="tight", reason="step_budget", looping="false"),
        alert("RecoveryRateLow", agent="tight"),
        alert("ModelBreakerOpen", model="unpaid"),
        alert("ProviderErrorRateHigh", model="down"),
        alert("BacklogOld", agent="alone"),
        alert("RedisMemoryHigh", server="a", severity="warning"),
    ]
    with monitoring.alertmanager(tmp_path) as server:
        body = json.dumps([{"labels": labels} for labels in heard + silenced]).encode()
        urlopen(Request(f"http://127.0.0.1:{server.port}/api/v2/alerts", body, {"Content-Type": "application/json"}))
        wait_until(lambda: len(server.inhibited()) >= len(silenced))
        assert {frozenset(each.items()) for each in server.inhibited()} == {frozenset(a.items()) for a in silenced}
