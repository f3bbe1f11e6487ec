"""How a recorded run is played back: what the user sends, what the model says, and which tools exist."""

import re
from itertools import pairwise

from stepfleet import ToolCall

PLACE = "recorded_place"
"""Added to each call's arguments. A run may make one call twice and get two results, so a tool must be told which."""
HINT = "This error was recorded."

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_READS = re.compile(r"get_|search|find_|check_|list_|read_|extract_|lookup|calculate|think", re.IGNORECASE)


def is_tool(name: str) -> bool:
    """Any other name is a sentence that a model made up."""
    return bool(_NAME.fullmatch(name))


def is_idempotent(name: str) -> bool:
    return bool(_READS.match(name))


def turns_of(run) -> list[range]:
    """For each user message, the recorded steps that follow it."""
    starts = sorted({0, *(step for step in run.turn_starts if 0 < step < len(run.steps))})
    return [range(*ends) for ends in pairwise([*starts, len(run.steps)])]


def task_for(number: int, turn: int) -> str:
    return f"Replay run {number}, turn {turn}."


def answer_for(number: int, turn: int) -> str:
    return f"Replayed run {number}, turn {turn}."


def script_for(runs):
    def script(asked):
        number, turn = map(int, re.findall(r"\d+", asked.task))
        step = asked.step - turn  # Each earlier turn ended in an answer, which the records leave out.
        if step not in turns_of(runs[number])[turn]:
            return answer_for(number, turn)
        calls = enumerate(runs[number].steps[step])
        return [ToolCall(call.tool, {**call.args, PLACE: [number, step, position]}) for position, call in calls]

    return script
