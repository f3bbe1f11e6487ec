"""The short version of the chaos benchmark, and proof that its checker can fail."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest

from stepfleet import Budgets, Client
from stepfleet.testing import LocalServer, StandIn, eventually

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
pytestmark = pytest.mark.timeout(400)


def chaos(*arguments):
    done = subprocess.run(
        [sys.executable, CHAOS, "--json", "--runs", "250", "--faults", "10", *arguments], capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("topology", "own_fault"), [("standalone", "restart_redis"), ("cluster", "migrate_slot"), ("sentinel", "fail_over")]
)
def test_no_promise_breaks_under_faults(topology, own_fault):
    code, report = chaos("--topology", topology)

    assert (code, report["examples"]) == (0, [])
    assert report["accepted"] == 250
    assert report["faults"]["kill"] + report["faults"]["freeze"] == 10
    assert report["faults"][own_fault] == 1
    assert report["takeovers"] > 0
    assert report["endings"]["finished"] > 50


@pytest.mark.anyio
@pytest.mark.parametrize("check_leases", [True, False])
async def test_the_checker_fails_when_the_lease_check_is_taken_out(check_leases, tmp_path, monkeypatch):
    """One freeze, placed in a model call. The benchmark's own land by chance, and a short run can miss."""
    monkeypatch.syspath_prepend(CHAOS.parent)
    from faults import agent, checker
    from faults.workers import ForkedWorker

    ledger, log, workers = tmp_path / "ledger", tmp_path / "workers.log", []

    def start_worker():
        arguments = ["faults.agent:agent", "--redis", server.url, "--lease", "1"]
        workers.append(ForkedWorker(arguments, api.env | {"CHAOS_LEDGER": str(ledger)}, log, check_leases=check_leases))
        stack.callback(workers[-1].kill)

    def freeze_the_first_caller(turn):
        api.script = agent.script
        workers[0].freeze()
        return agent.script(turn)

    def has_ended_twice():
        return sum(record.startswith(b'["end"') for record in raw.lrange("{stepfleet:0}:log:run-0", 0, -1)) == 2

    with LocalServer() as server, StandIn(freeze_the_first_caller) as api, ExitStack() as stack:
        raw = server.client()
        start_worker()
        async with Client(server.url) as client:
            await client.submit("chaos", "run-0", run_id="run-0", budgets=Budgets(max_seconds=300))
            await eventually(lambda: workers[0].is_frozen, 120)
            start_worker()
            await client.wait("run-0", 120)
        workers[0].thaw()
        await eventually(lambda: has_ended_twice() or re.search("step.(write_refused|lease_lost)", log.read_text()), 60)
        findings = checker.check([raw], {"run-0": checker.Accepted(120_000, Decimal(1), None)}, ledger, api.bills)

    found = {kind for kind, _, _ in findings.violations}
    assert not found if check_leases else found >= {"unsafe tool started twice", "step committed twice"}


def test_a_violation_is_reported_and_makes_the_benchmark_fail(monkeypatch, capsys):
    monkeypatch.syspath_prepend(CHAOS.parent)
    from chaos import main
    from faults import checker

    check = checker.check

    def check_with_a_line_repeated(servers, accepted, ledger, bills):
        lines = ledger.read_text().splitlines(keepends=True)
        ledger.write_text("".join([lines[0], *lines]))
        return check(servers, accepted, ledger, bills)

    monkeypatch.setattr(checker, "check", check_with_a_line_repeated)
    monkeypatch.setattr(sys, "argv", ["chaos.py", "--json", "--runs", "30", "--faults", "0"])
    with pytest.raises(SystemExit) as ending:
        main()

    assert ending.value.code == 1
    assert json.loads(capsys.readouterr().out)["violations"]["unsafe tool started twice"] == 1
