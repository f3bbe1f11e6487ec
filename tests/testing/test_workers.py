import signal

import pytest

from stepfleet import Agent, ScriptedModel, StepfleetError, StopReason
from stepfleet.testing import WorkerProcess

AGENT = """
import os
from stepfleet import Agent, ScriptedModel

print("{ not a log record")
names = sorted(name for name in os.environ if name.startswith(("STEPFLEET_", "ANTHROPIC_")))
agent = Agent("names", model=ScriptedModel(lambda turn: " ".join(names)))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "probe.py").write_text(AGENT)
    return tmp_path


@pytest.mark.anyio
async def test_a_worker_sees_only_the_settings_it_was_given_and_drains_on_terminate(
    start_worker, client, project, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "must-not-leak")
    worker = start_worker("probe:agent", cwd=project, concurrency=2, lease=5, env={"ANTHROPIC_LOG": "info"})
    run = await client.wait(await client.submit("names", "List them."), timeout=60)
    assert (run.stop_reason, run.answer) == (StopReason.FINISHED, "ANTHROPIC_LOG")

    worker.terminate()
    assert worker.wait() == 0
    assert len(worker.logs("worker.ready")) == 1


def test_a_frozen_worker_can_be_killed_and_its_output_stays_readable(redis_url, project):
    with WorkerProcess("probe:agent", redis=redis_url, cwd=project) as worker:
        worker.freeze()
        assert worker.alive
        worker.kill()
        assert (worker.alive, worker.wait()) == (False, -signal.SIGKILL)
    assert "not a log record" in worker.output


def test_a_worker_that_cannot_start_fails_with_its_output(start_worker, project):
    with pytest.raises(StepfleetError, match=r"(?s)exited with code [1-9].*no_such_module"):
        start_worker("no_such_module:agent", cwd=project)


@pytest.mark.anyio
async def test_serve_works_in_the_background_of_the_test(serve, client):
    async with serve(Agent("echo", model=ScriptedModel(lambda turn: turn.task)), concurrency=2):
        run = await client.wait(await client.submit("echo", "Hello."), timeout=60)
    assert run.answer == "Hello."
