import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from stepfleet import ConfigError
from stepfleet.testing import LocalServer, wait_until


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_server_never_evicts_and_leaves_nothing_behind():
    with LocalServer(args=("--maxmemory", "8mb")) as server:
        assert server.client().config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
        assert server.client().info()["maxmemory"] == 8 * 2**20
        assert subprocess.check_output([server.cli_path, "-p", str(server.port), "ping"]) == b"PONG\n"
    assert not server.alive
    assert not server.directory.exists()


@pytest.mark.parametrize(("appendonly", "survivor"), [("always", b"1"), (False, None)])
def test_data_survives_a_kill_only_with_the_append_only_file(appendonly, survivor):
    with LocalServer(appendonly=appendonly) as server:
        server.client().set("key", 1)
        server.kill()
        server.restart()
        assert server.client().get("key") == survivor


def test_a_restart_keeps_the_port_and_the_data():
    with LocalServer() as server:
        url, pid = server.url, server.pid
        server.client().set("key", 1)
        server.restart()
        assert (server.url, server.client().get("key")) == (url, b"1")
        assert server.pid != pid


def test_your_own_directory_is_kept_for_the_next_server(tmp_path):
    with LocalServer(directory=tmp_path / "with space") as server:
        server.client().set("key", 1)
    with LocalServer(directory=tmp_path / "with space") as server:
        assert server.client().get("key") == b"1"


def test_the_url_carries_the_password_and_the_certificate_authority():
    with LocalServer(password="p@ss/w rd", tls=True) as server:
        assert server.client().ping()
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(f"rediss://{server.url.partition('@')[2]}").ping()
        with pytest.raises(redis.ConnectionError, match="certificate"):
            redis.Redis.from_url(server.url.partition("?")[0]).ping()


def test_a_lost_race_for_the_port_moves_to_another():
    server = LocalServer()
    with socket.create_server(("127.0.0.1", server.port)) as rival, server:
        assert server.port != rival.getsockname()[1]
        assert server.client().ping()


def test_a_chosen_port_that_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as rival, pytest.raises(ConfigError, match="is in use"):
        LocalServer(port=rival.getsockname()[1]).start()


def test_a_bad_argument_is_reported_in_one_line():
    with pytest.raises(ConfigError, match="no-such-setting") as caught:
        LocalServer(args=("--no-such-setting", "1")).start()
    assert "\n" not in str(caught.value)


def test_a_wrong_server_variable_is_an_error_rather_than_a_fallback(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPFLEET_SERVER", str(tmp_path / "missing"))
    with pytest.raises(ConfigError, match="STEPFLEET_SERVER"):
        LocalServer()


def test_a_server_outlives_the_thread_that_started_it():
    server = LocalServer()
    with ThreadPoolExecutor(1) as thread:
        pid = thread.submit(server.start).result().pid
    with server:
        assert server.client().info()["process_id"] == pid


@pytest.fixture
def parent(tmp_path):
    """A process, in a group of its own, that holds a server and pings it on Ctrl-C."""
    script = """
import signal, sys, time
from stepfleet.testing import LocalServer
signal.signal(signal.SIGINT, lambda *_: print(server.client().ping(), flush=True))
with LocalServer(directory=sys.argv[1]) as server:
    print(server.port, server.pid, flush=True)
    while True:
        time.sleep(0.05)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE, process_group=0) as process:
        yield process
        process.kill()


def test_a_server_dies_with_a_parent_that_is_killed(parent):
    port, _ = map(int, parent.stdout.readline().split())
    assert listens(port)
    parent.kill()
    assert wait_until(lambda: not listens(port))


def test_ctrl_c_reaches_the_parent_and_not_its_server(parent):
    _, pid = map(int, parent.stdout.readline().split())
    assert os.getpgid(pid) != parent.pid
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.stdout.readline() == b"True\n"


def test_the_kit_imports_without_pytest():
    script = "import sys; sys.modules['pytest'] = None; from stepfleet.testing import *; print(LocalServer.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"LocalServer\n"
