"""Pairs tool results with their calls by id. Most templates print no ids, and leave the model only the order."""

from collections import defaultdict, deque
from itertools import groupby
from typing import TypeAlias

from runtime.prompt.conversation import ToolCall, ToolResult
from runtime.prompt.outline import OutlineEntry

Messages: TypeAlias = list[tuple[str, list[OutlineEntry]]]  # the role and the entries of each

_NO_RESULT = "(no result)"


def in_call_order(messages: Messages) -> Messages:
    """The messages, with the results that follow each round of calls in the order of those calls."""
    ordered: Messages = []
    calls: list[ToolCall] = []
    for is_assistant, group in groupby(messages, key=lambda message: message[0] == "assistant"):
        run = list(group)
        if is_assistant:
            calls = [entry.block for _, entries in run for entry in entries if isinstance(entry.block, ToolCall)]
        elif calls:
            run = _reordered(run, calls)
        ordered += run
    return ordered


def _reordered(run: Messages, calls: list[ToolCall]) -> Messages:
    """The results swap places among themselves. Those that answer none of the calls come last."""
    unanswered: defaultdict[str, deque[int]] = defaultdict(deque)  # a client may give several calls one id
    for position, call in enumerate(calls):
        unanswered[call.id].append(position)
    answers: dict[int, OutlineEntry] = {}
    strays = []
    for _, entries in run:
        for entry in entries:
            if not isinstance(entry.block, ToolResult):
                continue
            if positions := unanswered[entry.block.call_id]:
                answers[positions.popleft()] = entry
            else:
                strays.append(entry)

    places: deque[list[OutlineEntry]] = deque()  # what goes where each result stood
    position = 0
    for answered, entry in sorted(answers.items()):
        # A call that was passed over gets a result too, or it would seem to have the next one's.
        fillers = [entry._replace(block=ToolResult(call.id, (_NO_RESULT,))) for call in calls[position:answered]]
        places.append([*fillers, entry])
        position = answered + 1
    places.extend([entry] for entry in strays)

    def in_place_of(entry: OutlineEntry) -> list[OutlineEntry]:
        return places.popleft() if isinstance(entry.block, ToolResult) else [entry]

    return [(role, [new for entry in entries for new in in_place_of(entry)]) for role, entries in run]
