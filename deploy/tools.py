"""Get Prometheus, promtool, Alertmanager and amtool for the tests and the drill: `python deploy/tools.py`.

A program on PATH is used as it is. The others are unpacked from Debian's or Ubuntu's packages into `.tools/`,
which takes no root and starts no service.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

TOOLS = Path(__file__).resolve().parent.parent / ".tools" / "bin"
# Each program, and its name in Debian.
PROGRAMS = {
    "prometheus": "prometheus",
    "promtool": "promtool",
    "alertmanager": "prometheus-alertmanager",
    "amtool": "amtool",
}


class MissingTool(Exception):
    pass


def find(name: str) -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(TOOLS)])
    return shutil.which(name, path=path) or shutil.which(PROGRAMS[name], path=path)


def program(name: str) -> str:
    """The path of one of `PROGRAMS`, unpacked first if need be."""
    if not find(name):
        TOOLS.mkdir(parents=True, exist_ok=True)
        with (TOOLS / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel tests all ask at once.
            if not find(name):
                _unpack()
    if path := find(name):
        return path
    raise MissingTool(f"this system's packages do not hold {name}; install it on PATH")


def _unpack() -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        missing = ", ".join(name for name in PROGRAMS if not find(name))
        raise MissingTool(
            f"not found: {missing}. Only Debian and Ubuntu get them automatically; "
            "install Prometheus and Alertmanager, and put those programs on PATH"
        )
    print(f"Unpacking Prometheus and Alertmanager into {TOOLS}", file=sys.stderr)
    with TemporaryDirectory(dir=TOOLS.parent) as scratch:
        work = Path(scratch)
        # Package lists of our own: the system's may be missing or stale, and only root can update them.
        (work / "lists" / "partial").mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={work / 'lists'}", "-o", f"Dir::Cache={work}"]
        _run(work, *apt, "update")
        _run(work, *apt, "download", "prometheus", "prometheus-alertmanager")
        # From Debian 13 on, promtool has a package of its own. Before that, this finds nothing.
        subprocess.run([*apt, "download", "promtool"], cwd=work, capture_output=True)
        for package in work.glob("*.deb"):
            _run(work, "dpkg", "-x", package.name, "root")
        for name in PROGRAMS.values():
            if (unpacked := work / "root/usr/bin" / name).exists():
                unpacked.replace(TOOLS / name)


def _run(directory: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if done.returncode:
        raise MissingTool(f"{command[0]} failed; install Prometheus and Alertmanager on PATH instead: {done.stderr}")


if __name__ == "__main__":
    try:
        for each in PROGRAMS:
            program(each)
    except MissingTool as error:
        sys.exit(str(error))
