"""A real Prometheus and Alertmanager on loopback, with the shipped rules and routes, for the drill and the tests."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

from deploy import tools
from deploy.generate import ALERTMANAGER, RULES
from stepfleet.testing import wait_until
from stepfleet.testing.child import Child

NAMESPACE = "stepfleet"
SPEED = {"stepfleet.runs": 120, "stepfleet.fleet": 10}
"""How much shorter each group's windows are. The second stays long enough to ride out a slow scrape."""

_DURATION = re.compile(r"(?<=\[)\d+[smhd](?=\])|^\d+[smhd]$")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_HTTP = build_opener(ProxyHandler({}))


class Notice(NamedTuple):
    """One alert, as a receiver got it."""

    at: float
    receiver: str
    status: str
    labels: dict[str, str]
    text: str


class Api:
    def __init__(self, port: int) -> None:
        self.port = port

    def get(self, path: str, **parameters: str) -> Any:
        with _HTTP.open(f"http://127.0.0.1:{self.port}{path}?{urlencode(parameters)}", timeout=30) as response:
            return json.load(response)


class Prometheus(Api):
    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        found = self.get("/api/v1/query", query=expression)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]


class Alertmanager(Api):
    def __init__(self, port: int, notices: list[Notice]) -> None:
        super().__init__(port)
        self.notices = notices

    def inhibited(self) -> list[dict[str, str]]:
        return [alert["labels"] for alert in self.get("/api/v2/alerts") if alert["status"]["inhibitedBy"]]


@contextmanager
def exporter(url: str) -> Iterator[int]:
    """A real `stepfleet exporter`, and its port."""
    command = [sys.executable, "-m", "stepfleet", "exporter", "--redis", url, "--metrics-port", "0"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STEPFLEET_")}
    with closing(Child(command, env=environment)) as child:
        yield _port(child, "the exporter", "exporter.ready", r'"metrics_port": ?(\d+)\D')


def scrape(port: int) -> str:
    with _HTTP.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return response.read().decode()


@contextmanager
def alertmanager(directory: Path) -> Iterator[Alertmanager]:
    """The shipped routes and inhibitions, with short waits, and with every receiver turned into a local webhook."""
    notices: list[Notice] = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            for alert in body["alerts"]:
                text = alert["annotations"].get("description", "")
                notices.append(Notice(time.monotonic(), body["receiver"], alert["status"], alert["labels"], text))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.05,), daemon=True).start()
        config = yaml.safe_load(ALERTMANAGER.read_text())
        hook = [{"url": f"http://127.0.0.1:{receiver.server_port}/"}]
        config["receivers"] = [{"name": each["name"], "webhook_configs": hook} for each in config["receivers"]]
        for route in (config["route"], *config["route"]["routes"]):
            for wait in route.keys() & {"group_wait", "group_interval"}:
                route[wait] = shorten(route[wait], SPEED["stepfleet.runs"])
        path = _write(directory / "alertmanager.yml", config)
        flags = [f"--config.file={path}", f"--storage.path={directory / 'alerts'}", "--cluster.listen-address="]
        try:
            with _serving("alertmanager", flags, ready="Listening on") as port:
                yield Alertmanager(port, notices)
        finally:
            receiver.shutdown()


@contextmanager
def prometheus(directory: Path, jobs: dict[str, list[int]], alerts_to: Api | None = None) -> Iterator[Prometheus]:
    """Scrapes each job's ports every second, and evaluates the shipped rules on shortened windows."""
    rules = yaml.safe_load(RULES.read_text())
    for group in rules["groups"]:
        for rule in group["rules"]:
            for key in rule.keys() & {"expr", "for"}:
                rule[key] = shorten(rule[key], SPEED[group["name"]])

    def targets(*ports: int) -> list[dict[str, Any]]:
        return [{"targets": [f"127.0.0.1:{port}" for port in ports], "labels": {"namespace": NAMESPACE}}]

    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(_write(directory / "rules.yml", rules))],
        "alerting": {"alertmanagers": [{"static_configs": targets(alerts_to.port)}] if alerts_to else []},
        "scrape_configs": [{"job_name": job, "static_configs": targets(*ports)} for job, ports in jobs.items()],
    }
    path = _write(directory / "prometheus.yml", config)
    flags = [f"--config.file={path}", f"--storage.tsdb.path={directory / 'series'}", "--rules.alert.resend-delay=10s"]
    with _serving("prometheus", flags, ready="Server is ready") as port:
        yield Prometheus(port)


def shorten(text: str, speed: int) -> str:
    return _DURATION.sub(lambda found: f"{int(found[0][:-1]) * _SECONDS[found[0][-1]] * 1000 // speed}ms", text)


@contextmanager
def _serving(name: str, flags: list[str], ready: str) -> Iterator[int]:
    with closing(Child([tools.program(name), *flags, "--web.listen-address=127.0.0.1:0"])) as child:
        yield _port(child, name, ready, r"address=127\.0\.0\.1:([1-9]\d*)\s")


def _port(child: Child, name: str, ready: str, pattern: str) -> int:
    """The port that a child picked for itself, from its log."""

    def logged() -> re.Match[str] | None:
        if child.exit_code is not None:
            raise RuntimeError(f"{name} exited:\n{child.output}")
        return re.search(pattern, child.output) if ready in child.output else None

    return int(wait_until(logged, 120, what=name)[1])


def _write(path: Path, document: object) -> Path:
    path.write_text(yaml.safe_dump(document))
    return path
