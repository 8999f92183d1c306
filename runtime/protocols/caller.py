"""Who a call is made for."""

from msgspec import Struct

DEFAULT_TENANT = "default"


class Caller(Struct, frozen=True):
    tenant: str = DEFAULT_TENANT
    is_admin: bool = False
    share_global: bool = True

    @property
    def visible_tenant(self) -> str | None:
        """Whose requests and cache this caller may see; None is everybody's."""
        return None if self.is_admin else self.tenant
