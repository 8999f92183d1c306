"""Who may call a route.

A server with no keys trusts its network, but not a browser. A web page of another origin cannot drive it, either
directly or by pointing its own host name at the loopback address (DNS rebinding). `--allowed-origins`
names the exceptions.
"""

import ipaddress
import logging
from enum import Enum, auto

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from runtime.http.origins import ANY_ORIGIN
from runtime.http.tenants import Tenants
from runtime.protocols.caller import Caller

log = logging.getLogger("radixserve")


class Access(Enum):
    OPEN = auto()  # tells nothing about any tenant
    TENANT = auto()
    ADMIN = auto()  # sees or changes the whole cache


class Gate:
    def __init__(self, tenants: Tenants, host: str, origins: frozenset[str] = frozenset()) -> None:
        self._tenants = tenants
        self._is_local = is_loopback(host)
        self._origins = origins
        if tenants.keyless and ANY_ORIGIN in origins:
            log.warning("every web page may use this server and read its cached prompts; set --api-key")

    def admit(self, headers: Headers, access: Access) -> Caller:
        if access is Access.OPEN:
            return Caller()
        if self._tenants.keyless:
            self._refuse_foreign_pages(headers)
        keys = [headers.get("x-api-key", ""), _bearer_token(headers)]
        caller = self._tenants.identify(keys)
        if caller is None:
            problem = "the API key is not valid" if any(keys) else "send an API key as x-api-key or as a Bearer token"
            raise HTTPException(401, problem, {"www-authenticate": "Bearer"})
        if access is Access.ADMIN and not caller.is_admin:
            raise HTTPException(403, "this route covers all tenants, and needs the key given as --admin-api-key")
        return caller

    def _refuse_foreign_pages(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        names_other_origin = origin is not None and origin.lower().partition("://")[2] != host
        is_foreign = names_other_origin or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_allowed = origin is not None and (origin in self._origins or ANY_ORIGIN in self._origins)
        if is_foreign and not is_allowed:
            fix = "set --api-key, or name the page's origin in --allowed-origins"
            raise HTTPException(403, f"a server with no key refuses web pages of other origins; {fix}")
        name = _without_port(host)
        if self._is_local and name and not (is_loopback(name) or _address(name)):
            raise HTTPException(403, "a local server with no key answers only to localhost or an IP; set --api-key")


def is_loopback(host: str) -> bool:
    address = _address(host)
    if address:
        return address.is_loopback
    last_label = host.rstrip(".").rpartition(".")[2]
    return last_label == "localhost"


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
