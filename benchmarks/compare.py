"""Run workload W on stepfleet and its peers, taking turns, and print Markdown tables. See peers/workload.py for W.

The first use installs each peer into benchmarks/.envs/, and Postgres and Temporal's dev server from conda-forge.
"""

import argparse
import json
import math
import os
import platform
import sys
import time
from pathlib import Path

from peers import report
from peers.servers import Servers
from peers.systems import IN_FLIGHT, SYSTEMS

from stepfleet import ConfigError

LENGTHS = (10, 100)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=list(SYSTEMS), help="the systems to run")
    parser.add_argument("--steps", nargs="+", type=int, choices=LENGTHS, default=LENGTHS, help="the run lengths")
    parser.add_argument("--scale", type=float, default=1, help="multiply every number of runs by this")
    parser.add_argument("--full", action="store_true", help=f"at least {IN_FLIGHT} runs for slow systems too")
    parser.add_argument("--fsync", action="store_true", help="Redis and Postgres flush each write before replying")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    parser.add_argument("--svg", type=Path, help="write the chart here")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be more than zero")
    for path in (options.json, options.svg):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: name a file in a directory that exists")
    return options


def main() -> None:
    options = read_options()
    systems = [system for system in SYSTEMS.values() if system.name in options.only]
    for system in systems:
        system.python()
    machine = {
        "date": time.strftime("%Y-%m-%d"),
        "cores": os.cpu_count(),
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    rows: list[dict] = []
    with Servers(options.fsync) as servers:
        for round_ in range(1, options.rounds + 1):
            for steps in sorted(set(options.steps)):
                # Alternate the order, so that a machine that is slowing down or speeding up favours nobody.
                for system in systems if round_ % 2 else reversed(systems):
                    runs = max(math.ceil(system.runs[steps] * options.scale), IN_FLIGHT if options.full else 1)
                    row = {"round": round_, **system.measure(servers, steps, runs)}
                    rows.append(row)
                    progress = f"{row['steps_per_second']:,.0f} steps/s over {row['seconds']:.1f} s"
                    print(f"Round {round_}, {steps}-step runs, {system.label}: {progress}", file=sys.stderr)
                    if options.json:  # After each one, so that a late failure loses nothing.
                        options.json.write_text(json.dumps({"machine": machine, "measurements": rows}, indent=1) + "\n")
    print("{date}, {cores} cores, {platform}, Python {python}.".format(**machine), report.markdown(rows))
    if options.svg:
        options.svg.write_text(report.chart(rows))


if __name__ == "__main__":
    try:
        main()
    except ConfigError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
