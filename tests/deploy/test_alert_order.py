"""In an incident where runs loop, the loop alert comes first, by the rules' windows alone."""

from itertools import product

import pytest

from deploy.generate import RULES
from tests.deploy.simulation import agent, assert_rules, ended, expect, finished, fleet, series

START, STOP, END = 30, 90, 125
LOOP = 'ALERTS{alertname="StepfleetLoopRateHigh", alertstate="firing"}'
SYMPTOMS = "Stepfleet(BudgetStopRateHigh|BreakerTripsSustained|SpendRateHigh)"
SYMPTOM = f'ALERTS{{alertname=~"{SYMPTOMS}", alertstate="firing"}}'
TOO_EARLY = f"group by (agent) (last_over_time(({SYMPTOM} unless on (agent) {LOOP} offset 5m)[3h:1m]))"

# Runs an hour; the share that loop; the share of those that hit a budget before the detector has noticed.
GRID = list(product([3, 12, 60, 600, 60_000], [0.05, 0.1, 0.2, 0.5, 0.95], [0, 0.5]))


def ever(alerts):
    return f"group by (agent) (last_over_time({alerts}[3h]))"


def name(cell):
    return "{}-an-hour-{}-loop-{}-unseen".format(*cell)


def incident(minute, hourly, share, unseen):
    """Of all runs, 3% stop at a budget in any case. Of the loops that were seen, half reach a budget first."""
    runs = hourly * minute / 60
    loops = int(hourly * share * (min(max(minute, START), STOP) - START) / 60)
    missed = int(loops * unseen)
    at_budget = (loops - missed) // 2
    counters = (
        finished(runs - loops - int(runs * 0.03))
        + ended("step_budget", int(runs * 0.03) + missed)
        + ended("cost_budget", at_budget, looping=True)
        + ended("loop_detected", loops - missed - at_budget)
    )
    # $30 an hour in all while healthy, and five times the cost for a run that loops.
    return agent(dict(counters) | {("nano_usd", "billed"): 30e9 / hourly * (int(runs) + 4 * loops)})


@pytest.fixture(scope="module")
def grid():
    cells = series(lambda minute: fleet(**{name(cell): incident(minute, *cell) for cell in GRID}), END)
    # Series that stay at zero only slow promtool down.
    return [each for each in cells if each["values"] != f"0.000000+0x{END}" or "loop_detected" in each["series"]]


def test_the_loop_alert_leads_by_five_minutes_and_outlasts_its_symptoms(tmp_path, grid):
    # Among so few runs, one or two unseen loops pass the spend limit before the detector has seen any.
    few = 'agent:stepfleet_loop_stops:increase30m{agent=~"(3|12)-an-hour.*-0.5-unseen"}'
    plain = [f'{{agent="{name(cell)}"}}' for cell in GRID if cell[0] >= 60 and cell[1] >= 0.5]
    heavy = '{agent=~"(60|600|60000)-an-hour-0.9?5-loop.*"}'
    budget = 'ALERTS{alertname="StepfleetBudgetStopRateHigh", alertstate="firing"}'
    assert_rules(
        tmp_path,
        grid,
        expect(f"{TOO_EARLY} unless on (agent) {few}", END),
        expect(TOO_EARLY.replace("|SpendRateHigh", ""), END),
        expect(f"{ever(LOOP)} and on (agent) agent:stepfleet_loop_stops:increase30m{heavy}", END, *plain),
        expect(f"group({ever(budget)})", END, "{}"),
        expect(f"{LOOP} or {SYMPTOM}", END),
    )


def test_the_order_check_fails_when_the_loop_alert_is_slow(tmp_path):
    slow = tmp_path / "slow.yml"
    slow.write_text(RULES.read_text().replace("for: 2m", "for: 20m", 1))
    inputs = series(lambda minute: fleet(support=incident(minute, 600, 0.5, 0.5)), STOP)
    assert_rules(tmp_path, inputs, expect(TOO_EARLY, STOP, '{agent="support"}'), rules=slow)


def test_three_runs_an_hour_page_nobody_however_they_end(tmp_path):
    def at(minute):
        runs = minute // 20
        failing = {("ended_with_tool_errors",): runs, ("model_calls", "m", "error"): runs}
        failing |= {("tool_calls", "lookup"): 3 * runs, ("tool_errors", "lookup", "timeout"): 3 * runs}
        reasons = ("loop_detected", "step_budget", "repeated_error")
        return fleet(**{reason: agent(dict(ended(reason, runs)) | failing) for reason in reasons})

    fired = 'group by (alertname) (last_over_time(ALERTS{severity!="none"}[3h]))'
    assert_rules(tmp_path, series(at, 120), expect(fired, 120, '{alertname="StepfleetBreakerTripped"}'))


def test_copies_are_not_added_up_and_a_step_back_is_no_spike(tmp_path):
    """The freshest copy dies at minute 10, and a failover loses a few counts at minute 20."""

    def copy(lag, until):
        def at(minute):
            count = 1_000_000 + min(minute, 10) - lag - (5 if minute >= 20 else 0)
            counters = dict(ended("loop_detected", count)) | {("nano_usd", "billed"): count * 10**7}
            return fleet(support=agent(counters)) if minute <= until else None

        return at

    inputs = series(copy(0, 10), 25) + series(copy(1, 25), 25, {"namespace": "prod", "instance": "worker"})
    counted = "sum(agent:stepfleet_runs_finished:increase30m)"
    assert_rules(
        tmp_path,
        inputs,
        expect(f"{counted} == bool 10", 10, "{}"),
        expect(f"max_over_time({counted}[1h:1m]) == bool 10", 25, "{}"),
        expect('last_over_time(ALERTS{alertname="StepfleetSpendRateHigh"}[1h])', 25),
    )
