"""The web pages that may call this server (CORS): `--allowed-origins`, and the headers that tell a browser so."""

import re

import msgspec
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from runtime.errors import ConfigError

ANY_ORIGIN = "*"

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_EXPOSED_HEADERS = "request-id", "x-request-id", "retry-after"  # the SDKs read these


def parse_origins(flag: str | None) -> frozenset[str]:
    """Each origin is spelled as a browser sends it, because the two are compared as text."""
    text = (flag or "").strip()
    if text.startswith("["):
        try:
            entries = msgspec.json.decode(text, type=list[str])
        except (msgspec.DecodeError, UnicodeError) as error:
            example = """'["https://app.example.com"]'"""
            raise ConfigError(f"--allowed-origins is not a JSON list of strings, like {example}: {error}") from None
    else:
        entries = text.split(",") if text else []
    return frozenset(_normalize(entry.strip()) for entry in entries)


def cors_middleware(origins: frozenset[str]) -> list[Middleware]:
    """It answers a browser's preflight itself, since that carries no key. Keys go in headers, so cookies stay off."""
    if not origins:
        return []
    middleware = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],  # each SDK adds headers of its own
        allow_private_network=True,  # a public page may be allowed to call a server on localhost
        expose_headers=_EXPOSED_HEADERS,
    )
    return [middleware]


def _normalize(entry: str) -> str:
    if entry == ANY_ORIGIN:
        return entry
    match = _ORIGIN.fullmatch(entry.lower())
    if not match or int(match[3] or 0) > 65535:
        raise ConfigError(
            f"--allowed-origins: {entry!r} is not an origin; write it like https://app.example.com or "
            "http://localhost:3000, in ASCII and with no path or wildcard, or give * alone for every page"
        )
    scheme, host, port = match.groups()
    if port is None or int(port) == _DEFAULT_PORTS.get(scheme):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{int(port)}"
