"""Strands, with a stored session for each run. `--url` is the directory for its files."""

import json
from pathlib import Path

import uvloop
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models import Model
from strands.session import FileSessionManager
from workload import SYSTEM, TASK, TOOLS, W, in_flight, measure, model, read_options


class InstantModel(Model):
    def update_config(self, **config) -> None:
        pass

    def get_config(self) -> dict:
        return {}

    def structured_output(self, *args, **options):
        raise NotImplementedError("W has no structured output")

    async def stream(self, messages, *args, **options):
        reply = model(len(messages) // 2)
        yield {"messageStart": {"role": "assistant"}}
        if isinstance(reply, str):
            yield {"contentBlockDelta": {"delta": {"text": reply}}}
            yield {"contentBlockStop": {}}
        else:
            for call in reply:
                yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": call["id"], "name": call["name"]}}}}
                yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(call["input"])}}}}
                yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if isinstance(reply, str) else "tool_use"}}


class Strands:
    durability = "Local files, no fsync"

    def __init__(self) -> None:
        self.tools = [tool(each) for each in TOOLS.values()]

    def agent(self, run_id: str) -> Agent:
        return Agent(
            model=InstantModel(),
            system_prompt=SYSTEM,
            tools=self.tools,
            callback_handler=None,
            conversation_manager=NullConversationManager(),  # The default drops old messages, and W keeps them all.
            session_manager=FileSessionManager(run_id, storage_dir=W.url),
        )

    async def run_all(self, run_ids: list[str]) -> None:
        await in_flight(lambda run_id: self.agent(run_id).invoke_async(TASK), run_ids)

    async def stored_outputs(self, run_id: str) -> list[str]:
        blocks = [block for message in self.agent(run_id).messages[1:] for block in message["content"]]
        return [b.get("text") or b["toolResult"]["content"][0]["text"] for b in blocks if "toolUse" not in b]

    async def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in Path(W.url).rglob("*") if path.is_file())


if __name__ == "__main__":
    read_options()
    uvloop.run(measure(Strands()))
