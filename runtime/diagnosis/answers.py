"""What a diagnosis tells the caller."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct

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


class Miss(Struct, frozen=True, omit_defaults=True):
    """Why a request read less than it might have."""

    reason: Literal[
        "no_marker",
        "too_short",
        "first_write",
        "expired",
        "lease_refused",
        "beyond_lookback",
        "ttl_changed",
        "scope_changed",
        "betas_changed",
        "tools_changed",
        "system_changed",
        "messages_changed",
    ]
    detail: str = ""  # a sentence for people, with no prompt text in it
    block: str | None = None  # the first block that differs
    token_offset: int | None = None
    tokens_lost: int | None = None


class Comparison(Struct, frozen=True):
    """How a prompt differs from that of one earlier job, in the terms of the Messages API's diagnostics."""

    type: Literal["tools_changed", "system_changed", "messages_changed", "previous_message_not_found", "unavailable"]
    cache_missed_input_tokens: int | None = None
