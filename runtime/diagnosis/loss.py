"""The answer of a diagnosis: `usage.engine.loss`."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Reason: TypeAlias = Literal[
    "evicted",
    "tools_changed",
    "system_changed",
    "messages_changed",
    "template_rewrote",
    "namespace_changed",
    "no_checkpoint",
    "other_replica",
]


@dataclass(frozen=True, slots=True)
class Loss:
    """Tokens that a request computed, although its conversation had computed them before."""

    reason: Reason
    tokens_lost: int
    block: str | None  # where it starts: tools.0, system.1, messages.4.content.0
    token_offset: int
    advice: str = ""  # what to change; it never quotes the prompt
