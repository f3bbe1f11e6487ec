"""The stand-in, as the real SDK meets it."""

import json
import time
from decimal import Decimal

import anthropic
import httpx2
import pytest

from stepfleet import Price, ToolCall
from stepfleet.testing.stand_in import Bill, FullReply, Hang, HttpError, StandIn

TOOL = {"name": "look", "input_schema": {"type": "object"}}
TASK = {"role": "user", "content": "Task"}
TEXT = {"type": "text", "text": "Note."}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def api():
    with StandIn() as api:
        yield api


@pytest.fixture(scope="module")
def http():
    with httpx2.Client() as http:
        yield http


@pytest.fixture
def sdk(api, http):
    return anthropic.Anthropic(base_url=api.url, api_key=api.api_key, max_retries=0, http_client=http)


@pytest.fixture
def send(sdk):
    def send(messages=(TASK,), model="claude-sonnet-5-5", timeout=60, **fields):
        body = {"tools": [TOOL], **fields}
        return sdk.messages.create(model=model, max_tokens=500, messages=messages, extra_body=body, timeout=timeout)

    return send


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def said(reply):
    return assistant(*(block.to_dict() for block in reply.content))


def call(id):
    return {"type": "tool_use", "id": id, "name": "look", "input": {}}


def result(id, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": "found", **fields}


def history(*messages):
    return {"messages": [TASK, *messages]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"colour": "red"}, "colour: Extra inputs"),
        ({"temperature": 1}, "temperature"),
        ({"context_management": {}}, "context_management"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "must be greater"),
        ({"tools": [TOOL | {"name": "a.b"}]}, "should match pattern"),
        ({"tools": [TOOL, TOOL]}, "unique"),
        ({"tools": [{"name": "look"}]}, "input_schema"),
        ({"tools": [TOOL | {"input_schema": {"$ref": "#/$defs/A"}}]}, "should be 'object'"),
        ({"tools": [TOOL | {"input_schema": {"type": "object", "required": 1}}]}, "schema is invalid"),
        ({"tools": [TOOL | {"input_schema": {"type": "object", "anyOf": [{}]}}]}, "top level"),
        ({"tool_choice": {"type": "any"}}, "not supported"),
        ({"tool_choice": {"type": "none"}, "tools": []}, "together with tools"),
        ({"cache_control": {"type": "forever"}}, "ephemeral"),
        ({"messages": []}, "at least one"),
        (history(user()), "non-empty"),
        (history(user({"type": "text", "text": " "})), "non-whitespace"),
        (history(user({"type": "video"})), "expected tags"),
        (history(user(call("a"))), "only be in `assistant`"),
        (history(assistant(TEXT)), "prefill"),
        (history(assistant(call("a"))), "without `tool_result`"),
        (history(assistant(call("a"), call("b")), user(result("a"))), "without `tool_result`"),
        (history(assistant(call("a")), TASK, user(result("a"))), "without `tool_result`"),
        (history(assistant(call("a")), user(TEXT, result("a"))), "come first"),
        (history(assistant(TEXT), user(result("a"))), "unexpected `tool_use_id`"),
        (history(assistant(call("a")), user(result("a"), result("a"))), "single result"),
        (history(*[assistant(call("a")), user(result("a"))] * 2), "ids must be unique"),
        (history(assistant(call("a")), user(result("a", is_error=True, content=""))), "cannot be empty"),
    ],
)
def test_a_request_that_breaks_a_rule_is_rejected_and_not_billed(api, send, fields, reason):
    with pytest.raises(anthropic.BadRequestError, match=reason) as raised:
        send(**fields)
    assert (raised.value.type, api.rejected) == ("invalid_request_error", [raised.value.api_message])
    assert api.bill == Bill()


def test_the_key_the_version_and_the_sizes_are_checked(api, http, send):
    def post(content=b"{}", **headers):
        headers = {"x-api-key": api.api_key, "anthropic-version": "2026-10-21"} | headers
        response = http.post(f"{api.url}/v1/messages", content=content, headers=headers, timeout=60)
        return f"{response.status_code} {response.json()['error']}"

    assert "401 {'type': 'authentication_error'" in post(**{"x-api-key": "wrong"})
    assert "header is required" in post(**{"anthropic-version": ""})
    assert "413 {'type': 'request_too_large'" in post(b" " * 32_000_001)
    assert "not valid JSON" in post(b"{")
    api.context_window = 100
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 100"):
        send()


def test_a_script_sees_the_turn_and_bills_are_kept_by_first_task(api, send):
    api.script = lambda turn: f"{turn.step} {turn.task} {turn.results} {turn.body['max_tokens']}"
    reply = send([TASK, assistant(TEXT), user(TEXT), assistant(call("a")), user(result("a"), TEXT | {"text": "No."})])
    assert reply.content[-1].text == "2 Note. ['found'] 500"
    assert api.bills == {"Task": api.bill}
    assert "authorization" not in api.requests[0].headers


def test_a_signature_binds_the_system_prompt_the_tools_and_earlier_messages(api, http, send):
    first = said(send(system="A"))
    for edit in (
        {"system": "B"},
        {"tools": [TOOL | {"description": "New."}]},
        {"messages": [user(TEXT), first, TASK]},
    ):
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            send(**{"messages": [TASK, first, TASK], "system": "A"} | edit)
    same = {"model": "m", "max_tokens": 50, "system": "A", "tools": [TOOL], "tool_choice": {"type": "none"}}
    same["messages"] = [user({"type": "text", "text": "Task", **CACHED}), first, TASK]
    headers = {"x-api-key": api.api_key, "anthropic-version": "2026-10-21"}
    reformatted = json.dumps(same, indent=2, sort_keys=True)
    assert http.post(f"{api.url}/v1/messages", content=reformatted, headers=headers).status_code == 200


def test_a_paused_turn_may_be_sent_back_last(api, send):
    api.script = lambda turn: "Done." if turn.step else FullReply(["Searching."], "pause_turn")
    assert send([TASK, said(send())]).stop_reason == "end_turn"


def test_tool_choice_none_gets_text_unless_it_is_ignored(api, send):
    api.script = lambda turn: ToolCall("look")
    assert send(tool_choice={"type": "none"}).content[-1].type == "text"
    api.ignore_tool_choice = True
    assert send(tool_choice={"type": "none"}).content[-1].type == "tool_use"


def test_the_sdks_own_accumulator_reads_the_same_reply_from_a_stream(api, sdk, send):
    api.script = lambda turn: FullReply(["Let me look into that for you.", ToolCall("look", {"q": "注文" * 20}, "a")])
    with sdk.messages.stream(model="claude-sonnet-5-5", max_tokens=500, messages=[TASK], tools=[TOOL]) as stream:
        streamed = stream.get_final_message()
    plain = send()
    assert (streamed.usage, streamed.stop_reason) == (plain.usage, "tool_use")
    assert (streamed.content[0].signature, streamed.content[1].text, streamed.content[2].input) == (
        plain.content[0].signature,
        plain.content[1].text,
        plain.content[2].input,
    )


def test_other_scripts_are_denser_than_english_and_never_above_a_token_a_byte(api, sdk):
    def count(text):
        return sdk.messages.count_tokens(model="m", messages=[user(TEXT | {"text": text})]).input_tokens

    assert count("abc" * 1000) * 2 < count("注" * 1000) <= 3000
    assert (api.count_calls, api.bill) == (2, Bill())


def test_the_cache_needs_a_mark_a_long_prefix_and_the_same_tool_choice(api, send):
    def cache(*arguments, **fields):
        usage = send(*arguments, **fields).usage
        return usage.cache_read_input_tokens, usage.cache_creation_input_tokens

    long = {"system": "word " * 1000}
    assert cache(**CACHED) == cache(**long) == (0, 0)
    _, written = cache(**long, **CACHED)
    read, added = cache([TASK, assistant(TEXT), TASK], **long, **CACHED)
    assert (read, 0 < added < 30) == (written, True)
    read, _ = cache([TASK, assistant(TEXT), TASK], tool_choice={"type": "none"}, **long, **CACHED)
    assert 1250 < read < written


def test_each_kind_of_token_is_billed_at_its_own_price(api, send):
    usage = {
        "input_tokens": 1_000_000,
        "output_tokens": 100_000,
        "cache_read_input_tokens": 2_000_000,
        "cache_creation_input_tokens": 3_000_000,
        "cache_creation": {"ephemeral_5m_input_tokens": 2_000_000, "ephemeral_1h_input_tokens": 1_000_000},
        "server_tool_use": {"web_search_requests": 3},
    }
    api.script = lambda turn: FullReply(["Done."], usage=usage)
    api.prices["mine"] = Price(1, 1)
    for model, usd in (("claude-sonnet-5-5", "12.23"), ("claude-haiku-5-5", "3.13"), ("mine", "7.63")):
        api.bill = Bill()
        send(model=model)
        assert api.bill == Bill(1, 6_100_000, Decimal(usd))


@pytest.mark.parametrize("hang", [True, False])
def test_a_call_is_billed_though_the_client_gives_up(api, send, hang):
    api.fail(Hang() if hang else None)
    api.latency = 0 if hang else 600
    with pytest.raises(anthropic.APITimeoutError):
        send(timeout=0.3)
    deadline = time.monotonic() + 30
    while not api.bill.calls and time.monotonic() < deadline:
        time.sleep(0.01)
    assert api.bill.calls == 1


def test_an_outage_lasts_until_it_is_lifted(api, send):
    api.fail(HttpError(529))
    with pytest.raises(anthropic.OverloadedError):
        send()
    api.fail(None)
    api.keep_requests = False
    assert send().stop_reason == "end_turn"
    assert (len(api.requests), api.rejected, api.bill.calls) == (1, [], 1)


def test_an_exception_in_a_script_is_raised_when_the_block_ends(http):
    with pytest.raises(ZeroDivisionError), StandIn(lambda turn: 1 / 0) as api:
        sdk = anthropic.Anthropic(base_url=api.url, api_key=api.api_key, http_client=http)
        with pytest.raises(anthropic.BadRequestError, match="script failed"):
            sdk.messages.create(model="m", max_tokens=5, messages=[TASK])
