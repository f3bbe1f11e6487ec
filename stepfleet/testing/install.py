"""Install a program from conda-forge into the user's cache directory, once, without root.

`python -m stepfleet.testing.install SPEC NAME` prints the program's path.
"""

import argparse
import asyncio
import fcntl
import hashlib
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platformdirs import user_cache_path

from stepfleet.core.errors import ConfigError


def conda_program(spec: str, name: str) -> Path:
    """The path of program `name` from the conda-forge package `spec`, such as "redis-server 8.*"."""
    cache = user_cache_path("stepfleet")
    label = re.sub(r"[^A-Za-z0-9]+", "-", spec).strip("-")[:40]
    prefix = cache / "programs" / f"{label}-{hashlib.sha256(spec.encode()).hexdigest()[:8]}"
    # Conda writes the prefix into binaries, so it cannot be built elsewhere and renamed: a marker says it is whole.
    marker = prefix / ".complete"
    if not marker.exists():
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            with prefix.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not marker.exists():
                    print(f"Installing {spec} from conda-forge into {prefix} (once).", file=sys.stderr, flush=True)
                    shutil.rmtree(prefix, ignore_errors=True)
                    with ThreadPoolExecutor(1) as thread:  # The caller's thread may be running an event loop.
                        thread.submit(asyncio.run, _install(spec, prefix, cache / "conda")).result()
                    marker.touch()
        except Exception as error:  # Rattler's errors share no base class.
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"cannot install {spec} from conda-forge ({cause}): install {name} yourself") from error
    # Plug-ins, such as Docker's, are not always under bin/.
    found = [path for path in (prefix / "bin" / name, *prefix.glob(f"lib*/**/{name}")) if path.is_file()]
    if not found:
        raise ConfigError(f"conda-forge's {spec} has no program named {name!r}: look in {prefix / 'bin'}")
    return found[0]


async def _install(spec: str, prefix: Path, cache: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"], [spec], gateway=Gateway(cache_dir=cache / "index"), virtual_packages=VirtualPackage.detect()
    )
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Install a program from conda-forge, once, and print its path.")
    parser.add_argument("spec", help='the package, such as "redis-server 8.*"')
    parser.add_argument("name", help="the program, such as redis-server")
    options = parser.parse_args()
    try:
        print(conda_program(options.spec, options.name))
    except ConfigError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
