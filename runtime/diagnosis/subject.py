"""The request that is being diagnosed, with the hashes that a miss and a loss both compare.

These hashes are Python's own, which are keyed anew in each process. They are never stored or shown.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from radix.contract.billing import Breakpoint, public_length
from runtime.diagnosis.images import ImagePlace, image_places
from runtime.prompt.conversation import Conversation, Prompt


class Setting(NamedTuple):
    """What decides a prompt's tokens and their path in the cache, beside the chat itself."""

    salt: int
    betas: int
    public_length: int
    options: int  # what the request tells the template: thinking, effort and the like
    tools_first: bool  # as in `Conversation`
    day: int  # as in `Prompt`

    @property
    def namespace(self) -> tuple[int, int]:
        return self.salt, self.betas


class HashedTool(NamedTuple):
    number: int  # among all tools, deferred ones too
    name: int
    definition: int


@dataclass(frozen=True, kw_only=True)
class Subject:
    id: str
    tenant: str
    chat: Conversation  # with no messages for a raw prompt
    prompt: Prompt
    markers: tuple[Breakpoint, ...]  # those that take effect
    salt: str = ""
    betas: frozenset[str] = frozenset()
    key: str = ""  # the caller's `prompt_cache_key`

    @cached_property
    def setting(self) -> Setting:
        chat = self.chat
        return Setting(
            salt=hash(self.salt),
            betas=hash(self.betas),
            public_length=public_length(self.markers),
            options=hash(repr((sorted(chat.template_options.items()), chat.effort))),
            tools_first=chat.tools_first,
            day=self.prompt.day,
        )

    @cached_property
    def tools(self) -> tuple[HashedTool, ...]:
        """Those that are in the prompt."""
        return tuple(
            HashedTool(number, hash(tool.name), hash((tool.name, tool.description, repr(tool.parameters))))
            for number, tool in enumerate(self.chat.tools)
            if not tool.deferred
        )

    @cached_property
    def images(self) -> tuple[ImagePlace, ...]:
        return image_places(self.prompt)


def first_changed_tool(new: tuple[HashedTool, ...], old: tuple[HashedTool, ...]) -> str | None:
    """Its path. Tools are compared by content and not by position, because a template may put them anywhere."""
    for now, was in zip_longest(new, old):
        if now is None or was is None or now.definition != was.definition:
            return f"tools.{(now or was).number}"
    return None
