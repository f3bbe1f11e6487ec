"""The download is replaced here. The real one runs whenever the suite finds no server on PATH."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepfleet import ConfigError
from stepfleet.testing import conda_program, install


@pytest.fixture
def outcomes(monkeypatch, tmp_path):
    """What each download does in turn: None for success, or the error that it ends with."""
    outcomes = []

    async def download(spec, prefix, cache):
        (prefix / "bin").mkdir(parents=True)
        await asyncio.sleep(0.05)
        if error := outcomes.pop(0):
            (prefix / "bin" / "tool").write_text("half")
            raise error
        (prefix / "bin" / "tool").write_text("whole")

    monkeypatch.setattr(install, "_install", download)
    monkeypatch.setattr(install, "user_cache_path", lambda _: tmp_path)
    return outcomes


def test_callers_at_the_same_time_share_one_install_and_one_notice(outcomes, capsys):
    outcomes.append(None)
    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda _: conda_program("tool 1.*", "tool").read_text(), range(4)))
    assert texts == ["whole"] * 4
    assert capsys.readouterr().err.count("\n") == 1


def test_a_failed_install_is_one_line_and_is_redone_from_nothing(outcomes):
    outcomes += [RuntimeError("no route\nto host"), None]
    with pytest.raises(ConfigError, match=r"\(no route to host\): install tool yourself"):
        conda_program("tool", "tool")
    assert conda_program("tool", "tool").read_text() == "whole"


@pytest.mark.anyio
async def test_it_installs_from_inside_an_event_loop_and_names_a_missing_program(outcomes):
    outcomes.append(None)
    with pytest.raises(ConfigError, match="no program named 'other'"):
        conda_program("tool", "other")
