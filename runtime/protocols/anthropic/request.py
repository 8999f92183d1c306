"""The body of `/v1/messages`, and the job that it asks for.

Bodies that mean the same make the same conversation: a string is one text block, and neither the attribution block
nor any field that is unknown here leaves a trace in it.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt.conversation import Conversation
from runtime.protocols.anthropic.blocks import MessageParam, TextBlock
from runtime.protocols.anthropic.content import ContentReader
from runtime.protocols.anthropic.conventions import NO_THREADS
from runtime.protocols.anthropic.edits import ContextManagement
from runtime.protocols.anthropic.tools import Toolbox, ToolParam
from runtime.protocols.bodies import MAX_MESSAGES, MAX_TOOLS, Count, ShortName, check_conversation
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, mark_end, mark_end_by_default, to_marker
from runtime.protocols.sampling import Sampling, with_notices, without_stops_if_json
from runtime.protocols.unsupported import Refused, Unsupported, refuse_unsupported

_TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingMode(Struct):
    type: str
    budget_tokens: float | None = None  # clients compute it from `max_tokens`
    display: str | None = None

    @property
    def budget(self) -> int | None:
        """Gateways pass on other APIs' -1 for no limit."""
        budget = self.budget_tokens
        return int(budget) if self.is_on and budget is not None and budget >= 0 else None

    @property
    def is_on(self) -> bool:
        """`between_tools` is how thinking is turned off on hosted models that write notes between their calls."""
        return self.type not in ("disabled", "between_tools")


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: str | None = None
    task_budget: Any = None


class _Diagnostics(Struct):
    previous_message_id: ShortName | None = None


class _Resumption(Struct):
    token: str | None = None  # without one it only offers to resume a reply, which this server never asks for


class MessagesBody(Struct, kw_only=True):
    messages: Annotated[list[MessageParam], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None  # needed to run, but not to count or probe
    system: str | list[TextBlock] | None = None
    tools: Annotated[list[ToolParam], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingMode | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's spelling of output_config.format
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool | None = None
    cache_control: CacheControl | None = None
    diagnostics: _Diagnostics | None = None
    context_management: ContextManagement | None = None  # the route makes these edits, since they need a tokenizer
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    no_store: bool | None = None
    min_tokens: Count | None = None  # this and the next are vLLM's
    chat_template_kwargs: dict[str, Any] | None = None
    thread: Any = None
    resumption: _Resumption | None = None
    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    image_data: Annotated[Any, Refused("send each image as a block of a message")] = None  # as on /generate

    @property
    def omits_thinking(self) -> bool:
        """Updates and titles are shown in place of the reasoning, and no model here writes them."""
        return self.thinking is not None and self.thinking.display in ("omitted", "updates", "titles")


def to_job(origin: Origin, body: MessagesBody, tools_first: bool) -> Job:
    """With `tools_first`, the tools are rendered ahead of the system text."""
    _refuse_unsupported(body)
    config = body.output_config or _OutputConfig()
    output_format = config.format or body.output_format
    notices = body.context_management.notices if body.context_management else []
    if config.task_budget:
        notices.append("output_config.task_budget: the model is not told of it; max_tokens limits each reply")
    sampling = Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        stop=body.stop_sequences,
        ignore_eos=body.ignore_eos,
        json_schema=output_format.schema if output_format else None,
    )
    job = sampling.job(
        origin,
        f"msg_{origin.id}",
        _conversation(origin, body, tools_first, notices),
        seed=body.seed,
        cache_salt=body.cache_salt,
        no_store=body.no_store,
        compare_with=body.diagnostics.previous_message_id if body.diagnostics else None,
        max_new_tokens=body.max_tokens,
        min_new_tokens=body.min_tokens,
    )
    return without_stops_if_json(with_notices(job, notices))


def _refuse_unsupported(body: MessagesBody) -> None:
    if body.thread:
        raise InvalidRequestError(NO_THREADS)
    if body.resumption and body.resumption.token:
        raise InvalidRequestError("resumption.token: this server did not issue it; send the conversation without it")
    refuse_unsupported(body)


def _conversation(origin: Origin, body: MessagesBody, tools_first: bool, notices: list[str]) -> Conversation:
    toolbox = Toolbox(origin, body.tools or (), notices)
    reader = ContentReader(origin, toolbox, notices)
    messages = (*reader.system(body.system), *reader.messages(body.messages))
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise InvalidRequestError("tool_choice.name: required when the type is 'tool'")
    if choice.type == "tool" and choice.name in toolbox.left_out:
        raise InvalidRequestError(f"tool_choice.name: {choice.name!r} is a hosted tool, which this server cannot run")
    thinking = body.thinking or _ThinkingMode("disabled")
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    conversation = Conversation(
        messages=messages,
        tools=tuple(toolbox.tools),
        tools_first=tools_first,
        prefill=messages[-1].role == "assistant",
        template_options={"enable_thinking": thinking.is_on} | (body.chat_template_kwargs or {}),
        effort=next((config.effort for config in reversed(configs) if config and config.effort), None),
        tool_choice=_TOOL_CHOICES[choice.type],
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking_budget=thinking.budget,
    )
    check_conversation(conversation)
    conversation = mark_end(conversation, to_marker(origin, body.cache_control))
    return conversation if body.no_store else mark_end_by_default(origin, conversation)
