"""Measurements as Markdown tables and an SVG chart. A ratio is taken within each round, and then its median."""

from collections.abc import Iterable
from html import escape
from statistics import median

from peers.systems import IN_FLIGHT, SYSTEMS

Rows = list[dict]


def select(rows: Rows, system: str, steps: int) -> Rows:
    return [row for row in rows if (row["system"], row["steps"]) == (system, steps)]


def distinct(rows: Rows, field: str) -> list:
    return list(dict.fromkeys(row[field] for row in rows))


def by_speed(rows: Rows) -> list[str]:
    shortest = min(distinct(rows, "steps"))
    return sorted(distinct(rows, "system"), key=lambda name: -median(rates(rows, name, shortest)))


def rates(rows: Rows, system: str, steps: int) -> list[float]:
    return [row["steps_per_second"] for row in select(rows, system, steps)]


def lead_over(rows: Rows, others: list[str], steps: int) -> list[float]:
    """For each round, stepfleet's rate divided by the best rate among `others`."""
    rounds = zip(rates(rows, "stepfleet", steps), *(rates(rows, name, steps) for name in others), strict=False)
    return [ours / max(theirs) for ours, *theirs in rounds if theirs]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return number(values[0]) if values else ""
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def markdown(rows: Rows) -> str:
    parts = [f"Rounds: {len(distinct(rows, 'round'))}. Figures are medians, with the lowest and highest in brackets."]
    for steps in distinct(rows, "steps"):
        parts += [f"**{steps}-step runs**", _figures(rows, steps)]
    if any(row["in_flight"] < IN_FLIGHT for row in rows):
        parts.append(
            f"Where there are fewer than {IN_FLIGHT} runs, the number was lowered to keep the measurement short, and"
            " all were in flight at once. That can understate a system that waits on its store: `--full` does not."
        )
    stores = ([SYSTEMS[name].label, select(rows, name, rows[0]["steps"])[0]["durability"]] for name in by_speed(rows))
    parts.append(table(["System", "Store"], stores))
    if "stepfleet" in distinct(rows, "system"):
        parts.append(_ratios(rows))
    return "\n\n".join(parts)


def _figures(rows: Rows, steps: int) -> str:
    def line(name: str) -> list[str]:
        own = select(rows, name, steps)
        server = [row["server_cpu_ms"] for row in own if row["server_cpu_ms"] is not None]
        return [
            SYSTEMS[name].label,
            f"{own[0]['runs']:,}",
            spread(rates(rows, name, steps)),
            "" if name == "stepfleet" else spread(lead_over(rows, [name], steps)),
            number(median(row["worker_cpu_ms"] for row in own)),
            number(median(server)) if server else "",
            number(median(row["stored_bytes"] for row in own) / 1000),
        ]

    header = ["System", "Runs", "Steps/s", "stepfleet's rate ÷ this", "Worker CPU ms a step", "Server CPU ms a step"]
    return table([*header, "KB stored a run"], map(line, by_speed(rows)))


def _ratios(rows: Rows) -> str:
    lengths = sorted(distinct(rows, "steps"))
    runtimes = [name for name in distinct(rows, "system") if SYSTEMS[name].is_agent_runtime]
    ours = [select(rows, "stepfleet", steps) for steps in lengths]
    lines = [
        ["Steps/s ÷ the best agent runtime's", *(spread(lead_over(rows, runtimes, steps)) for steps in lengths)],
        [
            f"Worker CPU a step ÷ that of {lengths[0]}-step runs",
            "",
            *(
                spread(
                    [long["worker_cpu_ms"] / short["worker_cpu_ms"] for short, long in zip(ours[0], own, strict=True)]
                )
                for own in ours[1:]
            ),
        ],
        [
            "Bytes stored ÷ bytes of messages",
            *(number(median(row["stored_bytes"] / row["message_bytes"] for row in own)) for own in ours),
        ],
    ]
    return table(["stepfleet", *(f"{steps}-step runs" for steps in lengths)], (line for line in lines if any(line[1:])))


def chart(rows: Rows) -> str:
    """One panel of bars for each run length, on one linear scale. Whiskers span the rounds."""
    width, left, longest, pitch = 820, 230, 510, 26
    scale = longest / max(row["steps_per_second"] for row in rows)
    shapes, y = [], 6
    for steps in distinct(rows, "steps"):
        y += pitch
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">Steps a second on one worker, {steps}-step runs</text>')
        for name in by_speed(rows):
            y += pitch
            values = rates(rows, name, steps)
            low, middle, high = (scale * value for value in (min(values), median(values), max(values)))
            colour = "#0969da" if name == "stepfleet" else "#afb8c1"
            shapes += [
                f'<text x="{left - 10}" y="{y}" text-anchor="end">{escape(SYSTEMS[name].label)}</text>',
                f'<rect x="{left}" y="{y - 14}" width="{middle:.1f}" height="18" fill="{colour}"/>',
                f'<path d="M{left + low:.1f} {y - 5}H{left + high:.1f}" stroke="#1f2328"/>',
                f'<text x="{left + high + 8:.1f}" y="{y}">{median(values):,.0f}</text>',
            ]
        y += pitch // 2
    y += pitch // 2
    note = f"Rounds: {len(distinct(rows, 'round'))}. Bars are medians, and lines run from the lowest to the highest."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y + 16}" width="{width}" role="img"'
            ' font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>Steps a second on workload W</title>",
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            *shapes,
            f'<text x="16" y="{y}" fill="#57606a">{note}</text>',
            "</svg>\n",
        ]
    )
