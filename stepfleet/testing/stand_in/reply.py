"""What a script said, as the API would send it: whole, or as events."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from secrets import token_hex
from typing import Any

from msgspec import Struct, to_builtins

from stepfleet.core.tool import ToolCall
from stepfleet.models.scripted import scripted_calls
from stepfleet.testing.stand_in.history import sign
from stepfleet.testing.stand_in.request import Call
from stepfleet.testing.stand_in.script import FullReply, HttpError, Said
from stepfleet.testing.stand_in.tokens import block_tokens, text_tokens

_WITHOUT_TOOLS = "I cannot use tools now, so this is as far as I got."
_PIECE_CHARS = 16
_MOST_PIECES = 200
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Draft(Struct):
    message: dict[str, Any]
    cut_input: str | None
    """The start of the last call's arguments, if max_tokens fell inside them."""


def draft_reply(said: Said, call: Call, usage: dict[str, Any], *, thinking: bool, tools: bool) -> Draft:
    full = said if isinstance(said, FullReply) else FullReply([said] if isinstance(said, str) else scripted_calls(said))
    blocks, stop_reason = [_block(each) for each in full.blocks], full.stop_reason
    if not tools and any(block["type"] == "tool_use" for block in blocks):
        blocks = [block for block in blocks if block["type"] != "tool_use"] or [_block(_WITHOUT_TOOLS)]
        stop_reason = "end_turn" if stop_reason == "tool_use" else stop_reason
    if stop_reason == "auto":
        stop_reason = "tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn"
    if thinking and blocks and blocks[0]["type"] != "thinking":
        blocks.insert(0, {"type": "thinking", "thinking": ""})
    output, cut_input = sum(map(block_tokens, blocks)), None
    if output > call.max_tokens:
        blocks, cut_input = _cut(blocks, call.max_tokens)
        output, stop_reason = call.max_tokens, "max_tokens"
    for block in blocks:
        if block["type"] == "thinking":
            block.setdefault("signature", sign(call.chain[-1], block["thinking"]))
    message = {
        "id": f"msg_{token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "stop_details": full.stop_details,
        "usage": {**usage, "output_tokens": max(1, output), "service_tier": "standard", **full.usage},
    }
    return Draft(message, cut_input)


def _block(part: str | ToolCall | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ToolCall):
        return {
            "type": "tool_use",
            "id": part.id or f"toolu_{token_hex(12)}",
            "name": part.name,
            "input": part.arguments,
        }
    return dict(part)


def _cut(blocks: list[dict[str, Any]], room: int) -> tuple[list[dict[str, Any]], str | None]:
    kept: list[dict[str, Any]] = []
    for block in blocks:
        if (size := block_tokens(block)) <= room:
            kept.append(block)
            room -= size
            continue
        kind = block["type"]
        if room and kind in ("text", "thinking"):
            kept.append(block | {kind: _start(block[kind], room - block_tokens(block | {kind: ""}))})
        elif kind == "tool_use" and (spare := room - block_tokens(block | {"input": {}})) >= 0:
            return [*kept, block | {"input": {}}], _start(encode(block["input"]).decode()[:-1], spare + 1)
        break
    return kept, None


def _start(text: str, room: int) -> str:
    """The longest start of `text` that fits in `room` tokens."""
    return text[: bisect_right(range(1, len(text) + 1), room, key=lambda length: text_tokens(text[:length]))]


def events(draft: Draft) -> Iterator[dict[str, Any]]:
    message = draft.message
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
    late = {name: value for name, value in message["usage"].items() if name in ("server_tool_use", "iterations")}
    early = {name: value for name, value in message["usage"].items() if name not in late} | {"output_tokens": 1}
    yield {"type": "message_start", "message": message | dict.fromkeys(ending) | {"content": [], "usage": early}}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        start, deltas = _split(block, draft.cut_input if index == len(message["content"]) - 1 else None)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    late["output_tokens"] = message["usage"]["output_tokens"]
    yield {"type": "message_delta", "delta": ending, "usage": late}
    yield {"type": "message_stop"}


def _split(block: dict[str, Any], cut_input: str | None) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    match block["type"]:
        case "text":
            citations: Any = block.get("citations") or ()
            cited = [{"type": "citations_delta", "citation": each} for each in citations]
            start: dict[str, Any] = {"text": "", "citations": []} if cited else {"text": ""}
            return block | start, cited + _pieces("text_delta", "text", block["text"])
        case "thinking":
            signature = {"type": "signature_delta", "signature": block["signature"]}
            thought = _pieces("thinking_delta", "thinking", block["thinking"])
            return block | {"thinking": "", "signature": ""}, [*thought, signature]
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            text = cut_input or ("" if block["input"] == {} else encode(block["input"]).decode())
            return block | {"input": {}}, _pieces("input_json_delta", "partial_json", text)
        case "compaction":
            return {"type": "compaction", "content": None}, [block | {"type": "compaction_delta"}]
        case _:
            return block, []


def _pieces(kind: str, name: str, text: str) -> list[dict[str, Any]]:
    size = max(_PIECE_CHARS, len(text) // _MOST_PIECES)
    return [{"type": kind, name: text[at : at + size]} for at in range(0, len(text) or 1, size)]


def error_body(error: HttpError) -> dict[str, Any]:
    kind = error.type or _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    inner: dict[str, Any] = {"type": kind, "message": error.message or kind.replace("_", " ").capitalize()}
    if error.error_code:
        inner["details"] = {"error_code": error.error_code}
    return {"type": "error", "error": inner}


def encode(value: Any) -> bytes:
    """Compact JSON. A lone surrogate goes out as an escape, as it can from the API."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=to_builtins)
    return text.encode(errors="backslashreplace")


def encode_event(event: Mapping[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
