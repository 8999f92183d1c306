"""One call of a route, apart from how it arrived: over HTTP, or from `Engine`.

A handler takes a `Call` and returns either a value for JSON or a `Stream`. A stream yields its events in lists, each
of which is one write. Its first list comes once the request has been accepted, so a refusal is never a part of it.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct, field

from runtime.front.service import Service
from runtime.protocols.bodies import decode
from runtime.protocols.caller import Caller

Json: TypeAlias = dict[str, Any]
Stream: TypeAlias = AsyncGenerator[list[Json], None]

_LARGE_BODY_BYTES = 2**18

T = TypeVar("T")


def new_id() -> str:
    return secrets.token_hex(12)


class Call(Struct, frozen=True):
    service: Service
    caller: Caller
    body: bytes = b""
    betas: frozenset[str] = frozenset()
    query: Mapping[str, str] = {}  # with the parameters of the path
    id: str = field(default_factory=new_id)

    @property
    def model_name(self) -> str:
        return self.service.config.served_model_name or self.service.config.model_path

    async def read(self, kind: type[T]) -> T:
        return await self.compute(decode, self.body, kind)

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """Do work that grows with the body. For a large one it leaves the event loop, so that streams go on."""
        if len(self.body) < _LARGE_BODY_BYTES:
            return function(*args)
        return await asyncio.to_thread(function, *args)


Handler: TypeAlias = Callable[[Call], Coroutine[Any, Any, Any]]


def parse_betas(values: list[str]) -> frozenset[str]:
    return frozenset(beta for value in values for part in value.split(",") if (beta := part.strip()))
