"""What the model reads: a tool's value as text, within the size limits."""

import re
from collections.abc import Sequence

from msgspec import structs

from stepfleet.core.text import cut, storable
from stepfleet.core.tool import ToolResult
from stepfleet.core.typed import to_json

_MARKER = "\n[truncated: {:,} of {:,} bytes cut]\n"  # As `cut` writes it.
_FIND_MARKER = re.compile(rb"\n\[truncated: (\d[\d,]{0,20}) of (\d[\d,]{0,20}) bytes cut\]\n")


def render(value: object) -> str:
    """Never empty: a model takes an empty result for a failure, or for the end of its turn."""
    if isinstance(value, str):
        text = storable(str.__str__(value))
    elif isinstance(value, bytes | bytearray):
        text = value.decode(errors="replace")
    else:
        text = "" if value is None else to_json(value)
    return text if text and not text.isspace() else "(no output)"


def fit_step(results: Sequence[ToolResult], max_bytes: int) -> list[ToolResult]:
    """`results` within `max_bytes` in all. The largest are cut to one size, though never to less than a marker."""
    sizes = [len(each.content) if each.content.isascii() else len(each.content.encode()) for each in results]
    fitted = list(results)
    if sum(sizes) <= max_bytes:
        return fitted
    room = max_bytes
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        share, size = max(0, room) // (len(sizes) - done), sizes[index]
        if size > share:
            content = _cut_again(results[index].content, share)
            if (shorter := len(content.encode())) < size:
                fitted[index], size = structs.replace(results[index], content=content), shorter
        room -= size
    return fitted


def _cut_again(text: str, max_bytes: int) -> str:
    """As `cut`, but if `text` was cut before, the new marker counts from the original."""
    data = text.encode()
    for found in _FIND_MARKER.finditer(data):
        missing, total = (int(figure.replace(b",", b"")) for figure in found.groups())
        # Ours stands three quarters of the way through what was kept. One anywhere else is the tool's own text.
        if abs(found.start() - (total - missing) * 3 // 4) <= 8:
            break
    else:
        return cut(text, max_bytes)
    head, tail = data[: found.start()], data[found.end() :]
    total = max(total, missing + len(head) + len(tail))
    room = max(0, max_bytes - len(_MARKER.format(total, total)))
    start = head[: room * 3 // 4].decode(errors="ignore")
    end = tail[max(0, len(tail) - (room - room * 3 // 4)) :].decode(errors="ignore")
    return start + _MARKER.format(total - len((start + end).encode()), total) + end
