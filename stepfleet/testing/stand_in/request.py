"""The API's rules for a request's body."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, SchemaError
from msgspec import DecodeError, Meta, Raw, Struct, ValidationError, json

from stepfleet.testing.stand_in import tokens
from stepfleet.testing.stand_in.history import Facts, as_blocks, check_block, digest, read_history, ttl_of
from stepfleet.testing.stand_in.script import Rejection

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_TOOL_FIELDS = frozenset(
    "type name description input_schema strict cache_control defer_loading allowed_callers"  # noqa: SIM905
    " input_examples eager_input_streaming".split()
)
_BETA_FIELDS = ("mcp_servers", "context_management", "compaction", "fallbacks", "server_timeout_minutes")


class _ToolChoice(Struct, forbid_unknown_fields=True, frozen=True):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=1024)] | None = None


class _CountBody(Struct, forbid_unknown_fields=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1)]
    messages: list[Raw]
    system: Raw = Raw(b'""')
    tools: Raw = Raw(b"[]")
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    cache_control: Any = None
    speed: Literal["standard", "fast"] | None = None
    mcp_servers: Any = None
    context_management: Any = None
    compaction: Any = None


class _Body(_CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stream: bool = False
    stop_sequences: list[str] | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"
    inference_geo: str | None = None
    metadata: dict[str, Any] | None = None
    container: Any = None
    diagnostics: Any = None
    fallbacks: Any = None
    server_timeout_minutes: int | None = None


class _Prompt(Struct):
    digest: bytes
    tokens: int
    has_tools: bool
    cache_ttl: str | None


class Call(Struct):
    """A request that passed every check."""

    model: str
    messages: list[bytes]
    history: list[Facts]
    chain: list[bytes]
    prompt_tokens: int
    """For the system prompt and the tools."""
    input_tokens: int
    tool_choice: str
    cache_mark: tuple[int, str] | None
    """How many messages the last cache mark covers, and its lifetime."""
    max_tokens: int
    stream: bool
    may_think: bool


def read_call(raw: bytes, *, counting: bool, beta: bool) -> Call:
    try:
        return _read_call(json.decode(raw, type=_CountBody if counting else _Body), beta)
    except ValidationError as error:
        unknown = re.fullmatch(r"Object contains unknown field `(.*)`", str(error))
        raise Rejection(f"{unknown[1]}: Extra inputs are not permitted" if unknown else str(error)) from None
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Rejection(f"The request body is not valid JSON: {error}") from None


def _read_call(body: _CountBody, beta: bool) -> Call:
    for name in () if beta else _BETA_FIELDS:
        if getattr(body, name, None) is not None:
            raise Rejection(f"{name}: Extra inputs are not permitted")
    prompt = _read_prompt(bytes(body.system), bytes(body.tools))
    choice = body.tool_choice or _ToolChoice()
    if choice.type in ("any", "tool"):
        raise Rejection(f'tool_choice: type "{choice.type}" is not supported for this model')
    if body.tool_choice and not prompt.has_tools:
        raise Rejection("tool_choice: may only be given together with tools")
    max_tokens, stream = (body.max_tokens, body.stream) if isinstance(body, _Body) else (0, False)
    if body.thinking and 0 < max_tokens <= (body.thinking.budget_tokens or 0):
        raise Rejection("`max_tokens` must be greater than `thinking.budget_tokens`")
    prompt_tokens = prompt.tokens
    if output := body.output_config and body.output_config.format:
        if output.schema.get("type") == "object" and output.schema.get("additionalProperties") is not False:
            raise Rejection("output_config.format.schema: 'additionalProperties' must be explicitly set to false")
        prompt_tokens += tokens.SCHEMA_INSTRUCTIONS + tokens.json_tokens(output.schema)
    messages = [bytes(message) for message in body.messages]
    history, chain = read_history(messages, prompt.digest)
    ttls = [prompt.cache_ttl, *(facts.cache_ttl for facts in history)]
    ttls[-1] = ttl_of(body.cache_control) or ttls[-1]
    return Call(
        model=body.model,
        messages=messages,
        history=history,
        chain=chain,
        prompt_tokens=prompt_tokens,
        input_tokens=prompt_tokens + sum(facts.tokens for facts in history) + tokens.REPLY_START,
        tool_choice=choice.type,
        cache_mark=max(((covered, ttl) for covered, ttl in enumerate(ttls) if ttl), default=None),
        max_tokens=max_tokens,
        stream=stream,
        may_think=not body.thinking or body.thinking.type != "disabled",
    )


@lru_cache(maxsize=256)
def _read_prompt(raw_system: bytes, raw_tools: bytes) -> _Prompt:
    system = as_blocks(json.decode(raw_system, type=str | list[dict[str, Any]]) or [])
    tools = json.decode(raw_tools, type=list[dict[str, Any]])
    count = tokens.TOOL_INSTRUCTIONS if tools else 0
    ttls = [ttl_of(part.pop("cache_control", None)) for part in (*tools, *system)]
    for index, block in enumerate(system):
        check_block(block, f"system.{index}")
        count += tokens.block_tokens(block)
    for index, tool in enumerate(tools):
        if tool.get("type") in (None, "custom"):
            _check_tool(tool, f"tools.{index}.custom")
            count += tokens.json_tokens(tool)
        else:
            count += tokens.SERVER_TOOL
    names = [str(tool["name"]) for tool in tools if "name" in tool]
    if len(set(names)) < len(names):
        raise Rejection("tools: Tool names must be unique.")
    return _Prompt(digest([system, tools]), count, bool(tools), next(filter(None, reversed(ttls)), None))


def _check_tool(tool: dict[str, Any], where: str) -> None:
    for name in tool.keys() - _TOOL_FIELDS:
        raise Rejection(f"{where}.{name}: Extra inputs are not permitted")
    if not isinstance(name := tool.get("name"), str) or not _TOOL_NAME.fullmatch(name):
        raise Rejection(f"{where}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'")
    schema: Any = tool.get("input_schema")
    try:
        Draft202012Validator.check_schema(schema)  # pyright: ignore[reportUnknownMemberType]
    except SchemaError as error:
        raise Rejection(f"{where}.input_schema: JSON schema is invalid: {error.message}") from None
    if isinstance(schema, bool) or schema.get("type") != "object":
        raise Rejection(f"{where}.input_schema.type: Input should be 'object'")
    if schema.keys() & {"anyOf", "oneOf", "allOf"}:
        raise Rejection(f"{where}.input_schema: does not support oneOf, allOf, or anyOf at the top level")
