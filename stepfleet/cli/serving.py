"""Commands that run until they are signalled: worker, dev and exporter."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, NoReturn

import click

from stepfleet.cli.exits import Exit, exit_codes, report
from stepfleet.cli.options import connection, duration, together
from stepfleet.cli.targets import blame, load_agent
from stepfleet.core.errors import StepfleetError
from stepfleet.worker import logs

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PORT = click.IntRange(0, 65_535)


def _setting(flag: str, **details: Any) -> Callable[[Any], Any]:
    variable = f"STEPFLEET_{flag[2:].replace('-', '_').upper()}"
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **details)


_targets = click.argument("targets", metavar="MODULE:AGENT...", nargs=-1, required=True, envvar="STEPFLEET_AGENTS")
_metrics_host = _setting("--metrics-host", default="127.0.0.1", metavar="HOST", help="The address to serve them on.")
_logging = together(
    _setting("--log-format", type=click.Choice(["json", "text"]), help="Default: text on a terminal, else json."),
    _setting("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info"),
)
_worker_settings = together(
    _setting("--concurrency", type=click.IntRange(1), default=64, metavar="N", help="Steps under way at once."),
    _setting("--lease", type=duration, default="10s", help="How soon a dead worker's steps are taken over."),
    _setting("--grace", type=duration, default="30s", help="How long a drain lets steps finish."),
    _setting("--retention", type=duration, default="7d", help="How long finished runs are kept."),
    _setting("--metrics-port", type=_PORT, metavar="PORT", help="Serve /metrics, /healthz and /readyz. 0 picks one."),
    _metrics_host,
    _logging,
)


@click.command(epilog=exit_codes(ok="drained", failed="start-up failed", stuck="a tool blocked the event loop"))
@_targets
@connection
@_worker_settings
def worker(targets: tuple[str, ...], redis: str | None, namespace: str | None, **settings: Any) -> None:
    """Run the steps of one or more agents.

    Each is MODULE:AGENT or path/to/file.py:AGENT, or comes from STEPFLEET_AGENTS, with spaces between. MODULE is found
    in the current directory too. SIGTERM or Ctrl-C starts a drain; a second one hands the steps back at once.
    """
    _prepare(settings.pop("log_format"), settings.pop("log_level"))
    agents = [load_agent(target) for target in targets]

    from stepfleet.worker.worker import Worker

    async def serve() -> None:
        worker = Worker(agents, redis, namespace=namespace, on_stuck=lambda: os._exit(Exit.STUCK), **settings)
        loop = asyncio.get_running_loop()

        def drain() -> None:
            worker.stop()
            for number in _SIGNALS:
                loop.add_signal_handler(number, lambda: worker.stop(at_once=True))

        for number in _SIGNALS:
            loop.add_signal_handler(number, drain)
        gc.freeze()
        await worker.run()

    _run_to_exit(serve())


def _prepare(log_format: Literal["json", "text"] | None, log_level: str) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: _exit(Exit.OK))  # Nothing is held yet, so there is nothing to drain.
    logs.configure(log_format or ("text" if sys.stderr.isatty() else "json"), log_level)
    # Each step in flight holds a connection to the provider, and the usual soft limit is 1,024 or 256.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536) if hard < 0 else hard, hard))


def _run_to_exit(main: Coroutine[Any, Any, None]) -> NoReturn:
    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop
    try:
        new_event_loop().run_until_complete(main)
    except StepfleetError as error:
        _exit(report(error))
    except Exception as error:
        logging.getLogger("stepfleet").debug("worker.failed", exc_info=True)
        _exit(report(StepfleetError(f"{blame(error)} (--log-level debug gives the traceback)")))
    _exit(Exit.OK)


def _exit(code: int) -> NoReturn:
    """Leave without waiting for the threads and tasks that tools left behind."""
    with suppress(OSError, RuntimeError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
