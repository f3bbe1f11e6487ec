"""An empty store for each measurement, on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stepfleet.testing import LocalServer, conda_program, wait_until
from stepfleet.testing.child import Child, free_port

NOBODY = 65534


class Store(NamedTuple):
    url: str
    pid: int | None = None


def clean_environment() -> dict[str, str]:
    """No key, tracing address or database setting is inherited, and every system's telemetry is off."""
    return {
        **{name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ},
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "LANGSMITH_TRACING": "false",
        "OTEL_SDK_DISABLED": "true",
        "TEMPORAL_VERSION_CHECK_DISABLED": "1",
    }


class Servers(ExitStack):
    """With `fsync`, Redis and Postgres flush each write before they reply. Without, both may lose about a second."""

    def __init__(self, fsync: bool) -> None:
        super().__init__()
        self.fsync = fsync

    @contextmanager
    def redis(self) -> Iterator[Store]:
        with LocalServer(appendonly="always" if self.fsync else "everysec") as server:
            yield Store(server.url, server.pid)

    @contextmanager
    def files(self) -> Iterator[Store]:
        with tempfile.TemporaryDirectory(prefix="stepfleet-bench-") as directory:
            yield Store(directory)

    @contextmanager
    def temporal(self) -> Iterator[Store]:
        port = free_port()
        program = conda_program("temporalio-cli", "temporal")
        command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
        with _serving(command, ready="Server:", stop=signal.SIGKILL) as child:
            yield Store(f"127.0.0.1:{port}", child.pid)

    @contextmanager
    def postgres(self) -> Iterator[Store]:
        """A server of its own each time, so that no checkpoint or vacuum runs during another system's turn."""
        home, as_owner = self._postgres_home
        data, port = home / "data", free_port()
        subprocess.run([*as_owner, "cp", "-a", home / "template", data], check=True)
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": port,
            "unix_socket_directories": "",
            "shared_buffers": "512MB",
            "synchronous_commit": "on" if self.fsync else "off",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command = [*as_owner, home / "program/bin/postgres", "-D", data, *flags]
        try:
            with _serving(command, ready="ready to accept connections", stop=signal.SIGQUIT) as child:
                yield Store(f"postgresql://bench@127.0.0.1:{port}/postgres", child.pid)
        finally:
            shutil.rmtree(data)

    @cached_property
    def _postgres_home(self) -> tuple[Path, list[str]]:
        """A directory with the program and an empty database, and the command prefix that runs as its owner."""
        home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stepfleet-bench-")))
        as_owner, environment = [], None
        if os.geteuid() == 0:
            # Postgres must not run as root, and `nobody` cannot read root's cache. So it is installed here, each time.
            os.chown(home, NOBODY, NOBODY)
            as_owner = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            environment = {**os.environ, "XDG_CACHE_HOME": str(home / "cache")}
        install = [sys.executable, "-m", "stepfleet.testing.install", "postgresql 18.*", "postgres"]
        program = Path(subprocess.check_output(install, env=environment, umask=0o022, text=True).strip())
        (home / "program").symlink_to(program.parents[1])
        options = ["--username=bench", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb = [*as_owner, home / "program/bin/initdb", home / "template", *options]
        subprocess.run(initdb, check=True, cwd=home, env=clean_environment(), stdout=subprocess.DEVNULL)
        return home, as_owner


@contextmanager
def _serving(command: list, ready: str, stop: signal.Signals) -> Iterator[Child]:
    child = Child(command, env=clean_environment(), cwd="/")
    try:
        wait_until(lambda: ready in child.output or child.exit_code is not None, 120, what="a server to start")
        if child.exit_code is not None:
            raise SystemExit(f"a server did not start:\n{child.output}")
        yield child
    finally:
        child.stop(10, stop)
