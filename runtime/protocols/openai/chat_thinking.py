"""The many fields by which a chat completion asks for reasoning, read as one setting."""

from typing import NamedTuple

from msgspec import Struct

from runtime.protocols.bodies import first_given
from runtime.protocols.openai.conversational import ConversationBody


class _Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class _Thinking(Struct):
    type: str | None = None
    effort: str | None = None
    budget_tokens: int | None = None


class ThinkingSetting(NamedTuple):
    is_on: bool | None  # None leaves it to the effort, or else to the template
    effort: str | None
    budget: int | None
    is_shown: bool


class ThinkingBody(ConversationBody, kw_only=True):
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None  # vLLM's
    reasoning: bool | str | _Reasoning | None = None  # SGLang's and OpenRouter's
    thinking: bool | _Thinking | None = None  # SGLang's, and the Messages API's as gateways pass it on
    enable_thinking: bool | None = None  # as clients of Qwen's own API send it

    @property
    def thinking_setting(self) -> ThinkingSetting:
        reasoning = _reasoning(self.reasoning)
        thinking = _thinking(self.thinking)
        by_type = None if thinking.type is None else thinking.type != "disabled"
        budgets = self.thinking_budget, thinking.budget_tokens, reasoning.max_tokens
        return ThinkingSetting(
            is_on=first_given(by_type, self.enable_thinking, reasoning.enabled),
            effort=first_given(thinking.effort, reasoning.effort, self.reasoning_effort),
            budget=next((budget for budget in budgets if budget is not None and budget >= 0), None),  # -1 is no limit
            is_shown=self.include_reasoning is not False and not reasoning.exclude,
        )


def _reasoning(given: bool | str | _Reasoning | None) -> _Reasoning:
    if isinstance(given, bool):
        return _Reasoning(enabled=given)
    if isinstance(given, str):
        return _Reasoning(effort=given or None)
    return given or _Reasoning()


def _thinking(given: bool | _Thinking | None) -> _Thinking:
    if isinstance(given, bool):
        return _Thinking("enabled" if given else "disabled")
    return given or _Thinking()
