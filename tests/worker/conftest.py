from pathlib import Path

import pytest


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """An empty ledger for the agents of rig.py, here and in worker processes."""
    (tmp_path / "ledger").touch()
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))


@pytest.fixture
def spawn(start_worker, ledger):
    """Starts a worker process, by default for `rig.agent` with a lease of one second."""

    def start(target="rig:agent", *, lease=1, **options):
        return start_worker(f"tests.worker.{target}", lease=lease, cwd=Path(__file__).parents[2], **options)

    return start
