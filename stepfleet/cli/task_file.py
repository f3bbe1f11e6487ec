"""A JSON Lines file of tasks, checked whole before anything is submitted."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from math import isfinite
from typing import IO, Any, NamedTuple, cast
from unicodedata import normalize

from stepfleet.cli.output import did_you_mean
from stepfleet.core.budgets import Budgets
from stepfleet.core.errors import InvalidInput
from stepfleet.core.submission import Submission

_KEYS = ("task", "run_id", "id", "budgets", "tenant", "tools", "metadata", "delay", "priority")
_SHAPE = 'each line is one JSON string, or one object such as {"task": "..."}'


class Line(NamedTuple):
    number: int
    run_id: str
    submission: Submission
    is_named: bool
    """Whether the user chose the id. One that is derived from the task cannot belong to another task."""


def name_of(file: IO[bytes]) -> str:
    return getattr(file, "name", "<stdin>")


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Not `splitlines`, which also breaks at characters that a JSON string may hold."""
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name_of(file)}, line {number}: this is not UTF-8 text; save the file as UTF-8") from None
    return ((number, line) for number, line in enumerate(re.split(r"\r*\n|\r", text), 1) if line.strip())


def read_tasks(file: IO[bytes], agent: str, defaults: dict[str, Any], batch: str | None) -> list[Line]:
    lines: list[Line] = []
    occurrences = Counter[bytes]()
    first_with: dict[str, Line] = {}
    for number, text in numbered_lines(file):
        try:
            fields = _fields(parse_json(text))
            if is_named := "run_id" in fields:
                run_id = f"{batch}-{fields['run_id']}" if batch else fields["run_id"]
            else:
                # Not the line's bytes or its place, which change when a file is saved again, sorted or added to.
                identity = [agent, batch, {"tenant": defaults.get("tenant")} | fields]
                canonical = normalize("NFC", json.dumps(identity, sort_keys=True, ensure_ascii=False))
                content = sha256(canonical.encode(errors="surrogatepass")).digest()
                occurrences[content] += 1
                run_id = sha256(b"%b%d" % (content, occurrences[content])).hexdigest()[:20]
            line = Line(number, run_id, submission_of(agent, defaults, fields | {"run_id": run_id}), is_named)
            if (first := first_with.setdefault(run_id, line)).submission != line.submission:
                raise InvalidInput(f"line {first.number} has the id {run_id!r} too, with other content; change one")
        except ValueError as error:
            raise InvalidInput(f"{name_of(file)}, line {number}: {error}. Nothing was submitted") from None
        lines.append(line)
    if not lines:
        raise InvalidInput(f"{name_of(file)} holds no tasks; {_SHAPE}")
    return lines


def submission_of(agent: str, defaults: dict[str, Any], fields: dict[str, Any]) -> Submission:
    """A line's own fields win over the command's. Budgets and metadata are merged key by key."""
    merged = defaults | fields
    for name in ("budgets", "metadata"):
        merged[name] = defaults.get(name, {}) | fields.get(name, {}) or None
    if merged["budgets"]:
        merged["budgets"] = Budgets(**merged["budgets"])
    return Submission(agent, **merged)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {_SHAPE}") from None
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply; flatten it") from None


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"task": value}
    fields = {name: _whole(each) for name, each in _object(value, "a line", _KEYS).items() if each is not None}
    if "task" not in fields:
        raise InvalidInput(f"there is no task; {_SHAPE}")
    if "id" in fields and fields.setdefault("run_id", fields["id"]) != fields.pop("id"):
        raise InvalidInput("id and run_id are two names for one thing, and they differ; keep one")
    if type(run_id := fields.get("run_id", "")) is int:
        fields["run_id"] = str(run_id)
    elif not isinstance(run_id, str) or fields.get("run_id") == "":
        raise InvalidInput(f"the id must be text or a whole number; got {run_id!r:.40}")
    for name in ("delay", "priority"):
        if isinstance(fields.get(name), bool):
            raise InvalidInput(f"{name} must be a number, not true or false")
    if "budgets" in fields:
        budgets = _object(fields["budgets"], "budgets", Budgets.__struct_fields__)
        fields["budgets"] = {name: _whole(each) for name, each in budgets.items()}
    _object(fields.get("metadata", {}), "metadata", None)
    return fields


def _whole(value: Any) -> Any:
    """A data frame writes 3.0 for 3 in any column that has a gap. Past 2**53, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _object(value: Any, what: str, keys: tuple[str, ...] | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a JSON object; got {json.dumps(value):.40}")
    fields = cast("dict[str, Any]", value)
    for name in fields:
        if keys and name not in keys:
            nearest = did_you_mean(name.lower(), keys)
            raise InvalidInput(f"unknown key {name!r:.60}{nearest}; {what} may have {', '.join(keys)}")
    return fields


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInput(f"the key {name!r:.60} appears twice; keep one")
    return fields


def _finite(text: str) -> float:
    if not isfinite(number := float(text)):
        raise InvalidInput(f"{text:.40} is not a number that JSON can hold; write null or a string")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct, parse_float=_finite, parse_constant=_finite)
