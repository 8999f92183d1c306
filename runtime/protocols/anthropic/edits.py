"""`context_management`: clears old thinking and old tool results from a prompt. The caller keeps its whole history."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from runtime.front.job import Job
from runtime.prompt.conversation import (
    ContentBlock,
    Conversation,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolReference,
    ToolResult,
)
from runtime.protocols.bodies import Count
from runtime.protocols.call import Call, Json

_CLEAR_THINKING = "clear_thinking_20251015"
_CLEAR_TOOL_USES = "clear_tool_uses_20250919"
_MAX_EDITS = 8  # each may tokenize the prompt twice
_USUAL_BYTES_PER_TOKEN = 4
_CLEARED = "[This result was cleared, to save room.]"


class _Amount(Struct, frozen=True):
    type: str
    value: Count = 0


# The hosted API's defaults.
_TRIGGER = _Amount("input_tokens", 100_000)
_KEPT_TOOL_USES = 3
_KEPT_THINKING_TURNS = 1


class _Edit(Struct):
    type: str
    keep: str | _Amount | None = None
    trigger: _Amount | None = None
    clear_at_least: _Amount | None = None
    exclude_tools: frozenset[str] | None = None
    clear_tool_inputs: bool | frozenset[str] | None = None

    @property
    def keeps_all(self) -> bool:
        return (self.keep.type if isinstance(self.keep, _Amount) else self.keep) == "all"

    def num_kept(self, default: int) -> int:
        return self.keep.value if isinstance(self.keep, _Amount) else default


class ContextManagement(Struct):
    edits: Annotated[list[_Edit], Meta(max_length=_MAX_EDITS)] | None = None

    @property
    def notices(self) -> list[str]:
        skipped = [edit.type[:64] for edit in self.edits or () if edit.type not in _CLEARERS]
        return [f"context_management: this server lacks {kind!r}, so that edit was not made" for kind in skipped]


class _Clearing(NamedTuple):
    messages: list[Message]
    counts: dict[str, int]  # what was cleared, as the reply names it
    beyond_tokens: int = 0  # it is made only in a prompt longer than this


async def apply_edits(call: Call, job: Job, management: ContextManagement) -> tuple[Job, list[Json]]:
    """Returns the job with the edits that are due, and the reply's `applied_edits`."""
    applied = []
    for edit in management.edits or ():
        if edit.type not in _CLEARERS or edit.keeps_all:
            continue
        assert isinstance(job.prompt, Conversation)
        clearing = await call.compute(_CLEARERS[edit.type], edit, job.prompt.messages)
        if clearing is None:
            continue
        num_tokens = await _count(call, job)
        if num_tokens <= clearing.beyond_tokens:
            continue
        edited = replace(job, prompt=replace(job.prompt, messages=tuple(clearing.messages)))
        num_cleared = max(num_tokens - await _count(call, edited), 0)
        if edit.clear_at_least is None or num_cleared >= edit.clear_at_least.value:
            job = edited
            applied.append({"type": edit.type, "cleared_input_tokens": num_cleared} | clearing.counts)
    return job, applied


async def _count(call: Call, job: Job) -> int:
    """A history that is edited on every turn never stops growing. Once it is too long to tokenize, this is a guess."""
    size_bytes = await call.compute(call.counted_bytes, job)
    if size_bytes > call.max_counted_bytes:
        return size_bytes // _USUAL_BYTES_PER_TOKEN
    return await call.service.count_tokens(job)


def _clear_thinking(edit: _Edit, messages: tuple[Message, ...]) -> _Clearing | None:
    turns: list[list[int]] = [[]]  # of each turn, the indexes of the messages with thinking
    for index, message in enumerate(messages):
        if message.starts_turn:
            turns.append([])
        elif any(isinstance(block, Thinking) for block in message.blocks):
            turns[-1].append(index)
    turns = [turn for turn in turns if turn]
    num_cleared = len(turns) - edit.num_kept(_KEPT_THINKING_TURNS)
    if num_cleared <= 0:
        return None
    edited = list(messages)
    for turn in turns[:num_cleared]:
        for index in turn:
            blocks = [Text("") if isinstance(block, Thinking) else block for block in messages[index].blocks]
            edited[index] = replace(messages[index], blocks=tuple(blocks))
    return _Clearing(edited, {"cleared_thinking_turns": num_cleared})


def _clear_tool_uses(edit: _Edit, messages: tuple[Message, ...]) -> _Clearing | None:
    trigger = edit.trigger or _TRIGGER
    calls = [block for message in messages for block in message.blocks if isinstance(block, ToolCall)]
    if trigger.type == "tool_uses" and len(calls) <= trigger.value:
        return None
    num_old = max(len(calls) - edit.num_kept(_KEPT_TOOL_USES), 0)
    verdicts = [index < num_old and call.name not in (edit.exclude_tools or ()) for index, call in enumerate(calls)]
    if not any(verdicts):
        return None
    next_verdicts = iter(verdicts)
    is_cleared: dict[str, bool] = {}  # for the latest call with each id, since some clients reuse ids

    def clear(block: ContentBlock) -> ContentBlock:
        if isinstance(block, ToolCall):
            is_cleared[block.id] = next(next_verdicts)
            inputs = edit.clear_tool_inputs
            if is_cleared[block.id] and (inputs is True or block.name in (inputs or ())):
                return replace(block, arguments={})
        elif isinstance(block, ToolResult) and is_cleared.get(block.call_id):
            definitions = [part for part in block.content if isinstance(part, ToolReference)]  # their only place
            return replace(block, content=(_CLEARED, *definitions))
        return block

    edited = [replace(message, blocks=tuple(map(clear, message.blocks))) for message in messages]
    beyond_tokens = trigger.value if trigger.type == "input_tokens" else 0
    return _Clearing(edited, {"cleared_tool_uses": sum(verdicts)}, beyond_tokens)


_CLEARERS = {_CLEAR_THINKING: _clear_thinking, _CLEAR_TOOL_USES: _clear_tool_uses}
