"""The fields that chat completions and the Responses API share: OpenAI's cache markers, and the reasoning's settings.

A marker is either Anthropic's `cache_control`, as LiteLLM forwards it, or one of OpenAI's own. All of OpenAI's TTLs
are served as one hour.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct

from radix.contract.billing import MAX_BREAKPOINTS
from runtime.prompt.conversation import Conversation
from runtime.protocols.bodies import Count
from runtime.protocols.caller import Origin
from runtime.protocols.images import note_size_setting
from runtime.protocols.markers import CacheControl, mark_end, mark_end_by_default, mark_end_if_possible, to_marker
from runtime.protocols.openai.body import OpenAIBody
from runtime.protocols.openai.parts import ContentPart, OpenAITTL

MAX_KEY_CHARS = 1024

_ONE_HOUR = CacheControl("ephemeral", "1h")
_LONGEST = "1h, which is the longest that this server keeps; a read renews it"


class CacheOptions(Struct):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: OpenAITTL | None = None


class ConversationBody(OpenAIBody, kw_only=True):
    parallel_tool_calls: bool | None = None
    top_logprobs: Count | None = None
    cache_control: CacheControl | None = None
    prompt_cache_key: Any = None
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # this and the rest are vLLM's
    mm_processor_kwargs: Any = None
    thinking_token_budget: int | None = None  # -1 is no limit

    @property
    def conversation_key(self) -> str:
        """`prompt_cache_key` changes no answer, so an odd one is no reason to refuse the request."""
        key = self.prompt_cache_key
        if not isinstance(key, str):
            return ""
        return key if len(key) <= MAX_KEY_CHARS else sha256(key.encode()).hexdigest()

    @property
    def thinking_budget(self) -> int | None:
        budget = self.thinking_token_budget
        return None if budget is None or budget < 0 else budget

    def template_options(self, effort: str | None, thinks: bool | None = None) -> dict[str, Any]:
        if thinks is None and effort is not None:
            thinks = effort != "none"
        thinking = {} if thinks is None else {"enable_thinking": thinks}
        return thinking | (self.chat_template_kwargs or {})

    def note_image_settings(self, origin: Origin, notices: list[str]) -> None:
        if self.mm_processor_kwargs:
            note_size_setting(origin, "mm_processor_kwargs", notices)

    def mark_breakpoints(self, parts: Iterable[ContentPart], notices: list[str]) -> None:
        """Turn breakpoints into `cache_control`. Too many are no error on this API: the latest ones are written."""
        marked = [part for part in parts if part.prompt_cache_breakpoint]
        num_written = MAX_BREAKPOINTS - 1 if self._marks_end else MAX_BREAKPOINTS
        for part in marked[-num_written:]:
            part.cache_control = part.cache_control or _ONE_HOUR
        settings = [self.prompt_cache_options, *(part.prompt_cache_breakpoint for part in marked)]
        if any(each and each.ttl == "12h" for each in settings):
            notices.append(f"a ttl of 12h was served as {_LONGEST}")

    def mark_end(self, origin: Origin, conversation: Conversation, notices: list[str]) -> Conversation:
        if self.prompt_cache_retention == "24h":
            notices.append(f"a prompt_cache_retention of 24h was served as {_LONGEST}")
        conversation = mark_end(conversation, to_marker(origin, self.cache_control))
        if self._marks_end:
            return mark_end_if_possible(conversation, notices)
        opts_out = self.no_store or self._is_explicit
        return conversation if opts_out else mark_end_by_default(origin, conversation)

    @property
    def _is_explicit(self) -> bool:
        """Whether the caller wants no breakpoints but its own."""
        return self.prompt_cache_options is not None and self.prompt_cache_options.mode == "explicit"

    @property
    def _marks_end(self) -> bool:
        """Whether OpenAI's cache fields make the prompt's end a breakpoint."""
        is_asked = self.prompt_cache_options is not None or bool(self.prompt_cache_retention)
        return is_asked and not self._is_explicit


def note_verbosity(verbosity: str | None, notices: list[str]) -> None:
    if verbosity not in (None, "medium"):
        notices.append("verbosity: this model has no such setting; ask for the length in a message")
