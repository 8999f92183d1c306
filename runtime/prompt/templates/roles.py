"""Brings turns into an order and into roles that a template can show."""

from collections import defaultdict, deque

from runtime.prompt.templates.dialect import Dialect
from runtime.prompt.templates.probes import turn
from runtime.prompt.templates.template import REASONING_FIELDS, Turn


def join(*texts: str, separator: str = "\n") -> str:
    return separator.join(filter(None, texts))


def result_as_text(content: str) -> str:
    """How a tool's result is written in a user's turn."""
    return f"<tool_response>\n{content}\n</tool_response>"


def fit_roles(turns: list[Turn], dialect: Dialect, *, has_tools: bool) -> list[Turn]:
    """`has_tools` says whether the template is given any."""
    if dialect.takes_text_for_thought:
        turns = _with_text_kept(turns)
    if dialect.answers_last_call:
        turns = _interleaved(turns)
    turns = _merged_roles(_lone_results_as_text(turns, dialect), dialect)
    start = next((index for index, each in enumerate(turns) if each["role"] != "system"), len(turns))
    opener = turns[start]["role"] if start < len(turns) else "nobody"
    if not turns or (opener, has_tools) in dialect.unfit_openers:
        turns.insert(start, turn("user", ""))
    return turns


def _with_text_kept(turns: list[Turn]) -> list[Turn]:
    """The text beside a call joins the reasoning while the tool loop lasts, and is then a turn of its own."""
    replies = (index for index, each in enumerate(turns) if each["role"] == "assistant" and "tool_calls" not in each)
    last_reply = max(replies, default=0)
    fitted = []
    for index, each in enumerate(turns):
        if "tool_calls" not in each or not each["content"]:
            fitted.append(each)
            continue
        calls = turn("assistant", "", tool_calls=each["tool_calls"])
        if index < last_reply:
            fitted += turn("assistant", each["content"]), calls
        else:
            fitted.append(calls | {"content": join(each.get(REASONING_FIELDS[0], ""), each["content"])})
    return fitted


def _interleaved(turns: list[Turn]) -> list[Turn]:
    """Each result right behind the turn that has its call."""
    groups: list[list[Turn]] = []
    callers: defaultdict[str, deque[list[Turn]]] = defaultdict(deque)  # of the latest round's calls, by id
    for each in turns:
        if each["role"] == "tool" and callers[each["tool_call_id"]]:
            callers[each["tool_call_id"]].popleft().append(each)
            continue
        if not groups or each["role"] != "assistant" or groups[-1][-1]["role"] != "assistant":
            callers.clear()
        groups.append([each])
        for call in each.get("tool_calls", ()):
            callers[call["id"]].append(groups[-1])
    return [each for group in groups for each in group]


def _lone_results_as_text(turns: list[Turn], dialect: Dialect) -> list[Turn]:
    """A result is lone unless it follows its call, with only other results in between."""
    fitted: list[Turn] = []
    open_ids: set[str] = set()
    for each in turns:
        if each["role"] != "tool":
            open_ids = {call["id"] for call in each.get("tool_calls", ())}
        elif each["tool_call_id"] not in open_ids and not dialect.has_lone_results:
            each = turn("user", result_as_text(each["content"]))
            open_ids = set()
        fitted.append(each)
    return fitted


def _merged_roles(turns: list[Turn], dialect: Dialect) -> list[Turn]:
    """Turn into user messages the system messages that the template would refuse or move. Merge where it must."""
    if dialect.has_late_system and dialect.has_several_systems and not dialect.alternates:
        return turns
    groups: list[list[Turn]] = []  # the turns of each group become one
    is_leading = True  # only system messages so far
    for each in turns:
        is_system = each["role"] == "system"
        is_leading = is_leading and is_system
        allows_system = dialect.has_system if is_leading else dialect.has_late_system
        if is_system and not allows_system:
            if not each["content"]:
                continue
            each["role"] = "user"
        must_merge = is_leading or dialect.alternates
        if must_merge and groups and _can_merge(groups[-1][-1], each):
            groups[-1].append(each)
        else:
            groups.append([each])
    return [_merged(group) for group in groups]


def _can_merge(first: Turn, second: Turn) -> bool:
    return first["role"] == second["role"] != "tool" and "tool_calls" not in first and "tool_calls" not in second


def _merged(turns: list[Turn]) -> Turn:
    merged = turns[0].copy()
    for field in "content", *REASONING_FIELDS:
        if texts := [each[field] for each in turns if field in each]:
            merged[field] = join(*texts, separator="\n\n")
    return merged
