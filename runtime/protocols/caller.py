"""What a translator must know beside the body: the tenant, the betas, and whether the model sees images."""

import secrets

from msgspec import Struct, field

from radix.ttl import TTL
from runtime.images.sight import Blindness, Sight

DEFAULT_TENANT = "default"


class Caller(Struct, frozen=True):
    tenant: str = DEFAULT_TENANT
    is_admin: bool = False
    share_global: bool = True
    auto_cache: TTL | None = None  # its chats with no marker get one of this TTL at their end

    @property
    def visible_tenant(self) -> str | None:
        """Whose requests and cache this caller may see. None means everybody's."""
        return None if self.is_admin else self.tenant


def new_id() -> str:
    return secrets.token_hex(12)


class Origin(Struct, frozen=True, kw_only=True):
    """Where a request body came from: a live call, or a line of a file."""

    caller: Caller
    betas: frozenset[str] = frozenset()
    sight: Sight | Blindness = Blindness("")
    id: str = field(default_factory=new_id)


def parse_betas(values: list[str]) -> frozenset[str]:
    """Each value is a list of betas, separated by commas."""
    betas = {part.strip() for value in values for part in value.split(",")}
    return frozenset(betas - {""})
