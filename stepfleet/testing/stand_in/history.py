"""The API's rules for `messages`."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct, ValidationError, json

from stepfleet.testing.stand_in.script import Rejection
from stepfleet.testing.stand_in.tokens import MESSAGE, block_tokens

_ID = re.compile(r"[A-Za-z0-9_-]+")
_REQUIRED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"content": list},
    "thinking": {"thinking": str, "signature": str},
    "redacted_thinking": {"data": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "server_tool_use": {"id": str, "name": str, "input": dict},
    "mcp_tool_use": {"id": str, "name": str},
    "tool_result": {"tool_use_id": str},
    **{kind: {} for kind in ("container_upload", "compaction", "fallback", "mcp_tool_listing", "tool_reference")},
}
_ROLE_OF = {"tool_use": "assistant", "thinking": "assistant", "redacted_thinking": "assistant", "tool_result": "user"}
_LARGEST_REMEMBERED = 8_192


class _Message(Struct, forbid_unknown_fields=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class Facts(Struct, gc=False):
    """All that the stand-in needs from one message, so that a long history is not parsed again at every step."""

    role: str
    digest: bytes
    """The same for messages that are equal as JSON, whatever their thinking blocks and cache marks."""
    tokens: int
    blocks: int
    calls: list[str]
    results: list[str]
    thinking: list[tuple[int, str, str]]
    cache_ttl: str | None


def sign(history: bytes, thinking: str) -> str:
    return b64encode(sha256(history + thinking.encode(errors="surrogatepass")).digest()).decode()


def read_history(messages: Sequence[bytes], prompt_digest: bytes) -> tuple[list[Facts], list[bytes]]:
    """Each message's facts, and a digest of every prefix: `chain[n]` covers the prompt and the first n messages."""
    if not messages:
        raise Rejection("messages: at least one message is required")
    history: list[Facts] = []
    chain = [prompt_digest]
    ids: set[str] = set()
    waiting: list[str] = []
    for index, raw in enumerate(messages):
        try:
            facts = _remembered(raw) if len(raw) <= _LARGEST_REMEMBERED else _read(raw)
        except Rejection as rejection:
            raise Rejection(f"messages.{index}{rejection}") from None
        if waiting != facts.results:
            _check_pairs(index, waiting, facts.results)
        for call in facts.calls:
            if call in ids:
                raise Rejection(f"messages.{index}: `tool_use` ids must be unique: {call}")
            ids.add(call)
        for position, thinking, signature in facts.thinking:
            if signature != sign(chain[-1], thinking):
                raise Rejection(
                    f"messages.{index}.content.{position}: Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation."
                )
        waiting = facts.calls
        history.append(facts)
        chain.append(sha256(chain[-1] + facts.digest).digest())
    _check_pairs(len(messages), waiting, [])
    return history, chain


def _check_pairs(index: int, calls: list[str], results: list[str]) -> None:
    if orphans := [each for each in results if each not in calls]:
        raise Rejection(f"messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks: {orphans[0]}")
    if len(set(results)) < len(results):
        raise Rejection(f"messages.{index}: each tool_use must have a single result")
    if missing := [each for each in calls if each not in results]:
        raise Rejection(
            f"messages.{index - 1}: `tool_use` ids were found without `tool_result` blocks immediately after: "
            + ", ".join(missing)
        )


def _read(raw: bytes) -> Facts:
    try:
        message = json.decode(raw, type=_Message)
    except ValidationError as error:
        raise Rejection(f": {error}") from None
    if not message.content:
        raise Rejection(": all messages must have non-empty content")
    blocks = as_blocks(message.content)
    facts = Facts(message.role, b"", MESSAGE, len(blocks), [], [], [], None)
    for position, block in enumerate(blocks):
        where = f".content.{position}"
        check_block(block, where)
        kind = block["type"]
        if _ROLE_OF.get(kind, message.role) != message.role:
            raise Rejection(f"{where}: `{kind}` blocks can only be in `{_ROLE_OF[kind]}` messages")
        if kind == "tool_use":
            facts.calls.append(block["id"])
        elif kind == "thinking":
            facts.thinking.append((position, block["thinking"], block["signature"]))
        elif kind == "tool_result":
            if position != len(facts.results):
                raise Rejection(f"{where}: `tool_result` blocks must come first in their message")
            facts.results.append(block["tool_use_id"])
        facts.cache_ttl = ttl_of(block.pop("cache_control", None)) or facts.cache_ttl
        facts.tokens += block_tokens(block)
    if blocks[-1]["type"] == "thinking":
        raise Rejection(": The final block in an assistant message cannot be `thinking`.")
    facts.digest = digest([message.role, [block for block in blocks if "thinking" not in block["type"]]])
    return facts


_remembered = lru_cache(maxsize=32_768)(_read)


def check_block(block: Any, where: str) -> None:
    kind: Any = block.get("type") if type(block) is dict else None  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
    if not isinstance(kind, str) or not (kind in _REQUIRED or kind.endswith("_tool_result")):
        raise Rejection(f"{where}: Input tag {kind!r} found using 'type' does not match any of the expected tags")
    _check_fields(block, kind, where)


def _check_fields(block: Any, kind: str, where: str) -> None:
    for name, expected in _REQUIRED.get(kind, {}).items():
        if not isinstance(block.get(name), expected):
            raise Rejection(f"{where}.{kind}.{name}: Input should be a valid {expected.__name__}")
    if kind == "text" and not block["text"].strip():
        raise Rejection(f"{where}: text content blocks must contain non-whitespace text")
    if kind == "tool_use" and not _ID.fullmatch(block["id"]):
        raise Rejection(f"{where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
    if kind == "tool_result":
        content = block.get("content", "")
        if block.get("is_error") and not content:
            raise Rejection(f"{where}.tool_result: content cannot be empty if `is_error` is true")
        if type(content) not in (str, list):
            raise Rejection(f"{where}.tool_result.content: Input should be a valid string or list")
        for position, inner in enumerate(() if isinstance(content, str) else content):
            check_block(inner, f"{where}.tool_result.content.{position}")
            if block.get("is_error") and inner["type"] != "text":
                raise Rejection(f"{where}.tool_result: all content must be type `text` if `is_error` is true")


def as_blocks(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def ttl_of(mark: Any) -> str | None:
    if mark is None:
        return None
    for ttl in ("5m", "1h"):
        if mark in ({"type": "ephemeral"}, {"type": "ephemeral", "ttl": ttl}):
            return ttl
    raise Rejection(".cache_control: Input should have type 'ephemeral' and a ttl of '5m' or '1h'")


def digest(value: Any) -> bytes:
    return sha256(json.encode(value, order="sorted")).digest()
