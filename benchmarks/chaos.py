"""Runs of five steps under worker kills and freezes, provider outages and Redis faults, then an independent check.

    python benchmarks/chaos.py [--topology standalone|cluster|sentinel] [--runs 10000] [--faults 200] [--seed 1]

The seed fixes the budgets and the order of the faults, not where in a step each lands. Exits 1 if a promise is broken.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

from faults import agent, checker
from faults.injector import Injector, Topology, primaries, schedule
from faults.workers import ForkedWorker

from stepfleet import Budgets, Client, Submission
from stepfleet.core.snapshot import AgentSnapshot
from stepfleet.testing import LocalCluster, LocalSentinel, LocalServer, StandIn, eventually

TOPOLOGIES = {"standalone": LocalServer, "cluster": LocalCluster, "sentinel": LocalSentinel}
CAPPED = "capped"
CAP_FOR_EACH_RUN = Decimal("0.005")
"""A little over half of what the capped tenant's runs would spend."""


def plan_runs(rng: random.Random, count: int) -> list[Submission]:
    """A fifth belong to the capped tenant, and a fifth each have a token or dollar budget that is likely to bind."""
    submissions = []
    for number in range(count):
        tokens = rng.randrange(1_500, 6_000) if number % 5 == 1 else 120_000
        usd = Decimal(rng.randrange(5, 20)) / 1000 if number % 5 == 2 else Decimal("0.50")
        budgets, run_id = Budgets(max_tokens=tokens, max_usd=usd, max_seconds=1800), f"run-{number}"
        submissions.append(Submission("chaos", run_id, run_id, budgets, CAPPED if number % 5 == 0 else None))
    return submissions


async def drive(options: argparse.Namespace, topology: Topology, api: StandIn, folder: Path) -> dict:
    rng, started = random.Random(options.seed), time.monotonic()
    url = topology.url + (f"?wait_replicas={options.wait_replicas}" if options.wait_replicas else "")
    submissions, faults = plan_runs(rng, options.runs), schedule(rng, topology, options.faults)
    cap = CAP_FOR_EACH_RUN * sum(each.tenant == CAPPED for each in submissions)
    accepted: dict[str, checker.Accepted] = {}

    def start_worker() -> ForkedWorker:
        arguments = ["faults.agent:agent", "--redis", url, "--concurrency", "16", "--lease", str(options.lease)]
        env = api.env | {"CHAOS_LEDGER": str(folder / "ledger")}
        return ForkedWorker(arguments, env, folder / "workers.log", check_leases=not options.without_lease_check)

    async def submit(batch: list[Submission]) -> None:
        for each in batch:
            await client.submit_many([each])
            budgets = each.budgets
            accepted[each.run_id] = checker.Accepted(budgets.max_tokens, budgets.max_usd, each.tenant)
            await asyncio.sleep(0.004)

    async def look() -> AgentSnapshot:
        injector.supervise()
        return (await client.snapshot()).agents["chaos"]

    async def backlog_is_short() -> bool:
        return (await look()).queued < 100

    async def is_idle() -> bool:
        fleet = await look()
        return fleet.work + fleet.delayed == 0

    api.script = agent.script
    async with Client(url, patience=120) as client:
        await client.set_cap(CAPPED, cap, "month")
        injector = Injector(rng, topology, api, start_worker, options.lease)
        try:
            await eventually(client.workers, 120, what="the first worker")
            # Runs arrive all the way through, so that submits meet faults too, and each fault finds work under way.
            for number, fault in enumerate(faults):
                batch = submissions[number * options.runs // len(faults) : (number + 1) * options.runs // len(faults)]
                calls = api.bill.calls
                async with asyncio.TaskGroup() as group:
                    group.create_task(submit(batch))
                    with suppress(TimeoutError):
                        await eventually(lambda calls=calls: api.bill.calls > calls + 8, 10)
                    await injector.strike(fault)
                await eventually(backlog_is_short, 300)
            await eventually(lambda: not any(worker.is_frozen for worker in injector.workers), 60)
            with suppress(TimeoutError):  # The checker then names the runs that are left.
                await eventually(is_idle, options.patience)
        finally:
            injector.close()

    findings = checker.check([each.client() for each in primaries(topology)], accepted, folder / "ledger", api.bills)
    capped_bill = sum(api.bills[run].usd for run in accepted if accepted[run].tenant and run in api.bills)
    in_window = accepted.keys() & re.findall(r"(run-\d+)\r\n", injector.unreplicated.decode(errors="replace"))
    forgotten = sum(api.bills[run].usd for run in in_window if accepted[run].tenant and run in api.bills)
    if capped_bill > cap + forgotten:
        findings.add("bill above a ceiling", "", f"the capped tenant was billed ${capped_bill} against ${cap}")

    # Waiting for a replica protects submits and unsafe tools. It does not cover the record of a model call.
    excusable = {"bill above a ceiling"} | (
        set() if options.wait_replicas else {"run lost", "unsafe tool started twice"}
    )
    lost = [each for each in findings.violations if each[1] in in_window and each[0] in excusable]
    broken = [each for each in findings.violations if each not in lost]
    return {
        "topology": options.topology,
        "seconds": round(time.monotonic() - started),
        "accepted": len(accepted),
        "faults": dict(injector.done),
        "endings": dict(findings.endings),
        **findings.figures,
        "refused writes or lost leases": _count(folder / "workers.log", "step.write_refused", "step.lease_lost"),
        "requests rejected": len(api.rejected),
        "cap": f"${capped_bill:.4f} billed of ${cap:.4f}",
        "cap used": round(float(capped_bill / cap), 4),
        "lost in the failover's window": dict(Counter(kind for kind, _, _ in lost)),
        "runs in that window": len(in_window),
        "violations": {kind: sum(each[0] == kind for each in broken) for kind in checker.KINDS},
        "examples": [" ".join(each) for each in broken[:10]] + api.rejected[:3],
    }


def _count(log: Path, *events: str) -> int:
    text = log.read_text()
    return sum(text.count(f'"{event}"') for event in events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--topology", choices=TOPOLOGIES, default="standalone")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200, help="worker kills and freezes; other faults scale with it")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=float, default=1)
    parser.add_argument("--wait-replicas", type=int, default=0, help="with sentinel: confirm writes on a replica")
    parser.add_argument("--without-lease-check", action="store_true", help="take the check out: this must fail")
    parser.add_argument("--patience", type=float, default=300, help="seconds for the last runs to end")
    parser.add_argument("--keep", type=Path, help="a new folder for the ledger and the workers' log")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with (
        TemporaryDirectory() as scratch,
        TOPOLOGIES[options.topology](appendonly="always") as topology,
        StandIn(latency=0.02, keep_requests=False) as api,
    ):
        if options.keep:
            options.keep.mkdir()
        report = asyncio.run(drive(options, topology, api, options.keep or Path(scratch)))
    print(json.dumps(report) if options.json else "\n".join(f"{name}: {value}" for name, value in report.items()))
    sys.exit(1 if any(report["violations"].values()) or report["requests rejected"] else 0)


if __name__ == "__main__":
    main()
