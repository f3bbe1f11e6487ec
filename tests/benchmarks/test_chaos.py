"""The short version of the chaos benchmark, and proof that its checker can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_the_checker_fails_when_the_lease_check_is_taken_out():
    code, report = chaos("--without-lease-check", "--faults", "15", "--patience", "10")

    assert code == 1
    assert report["violations"]["unsafe tool started twice"] > 0
    assert report["violations"]["step committed twice"] > 0
