"""One call of a route from Python, written once for callers that block and for those that await.

A call is a generator of `Steps`. It runs in the caller's thread, and so does any iterator that the caller gave. It
yields coroutines, which are run on the engine's loop and whose results are sent back. Whatever else it yields is for
the caller: first the whole reply, or else `ITERATES` and then the items of an iterator.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine, Generator
from contextlib import closing
from types import AsyncGeneratorType
from typing import Any, NamedTuple, TypeAlias

from runtime.embedded.loop import LoopThread
from runtime.embedded.pictures import Picture
from runtime.errors import InvalidRequestError
from runtime.protocols.call import Call, Handler, Json, Stream

Steps: TypeAlias = Generator[Any, Any, None]

ITERATES = object()


class Arguments(NamedTuple):
    """What a request over HTTP would have in its body, its key and its headers."""

    body: Json | bytes
    tenant: str
    betas: frozenset[str] = frozenset()
    has_pictures: bool = False  # then encoding it takes too long for an event loop

    def encode(self) -> bytes:
        """The body goes through JSON, so that a call gets exactly the checks and limits of its route."""
        if isinstance(self.body, bytes):
            return self.body
        try:
            return json.dumps(self.body, allow_nan=False, default=_to_json).encode()
        except InvalidRequestError:  # that of a picture, which is a `ValueError` too
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the request cannot be written as JSON: {error}") from None

    async def with_pictures_written(self) -> "Arguments":
        if not self.has_pictures:
            return self
        return Arguments(await asyncio.to_thread(self.encode), self.tenant, self.betas)


def one_call(loop: LoopThread, handler: Handler, call: Call) -> Steps:
    reply = yield handler(call)
    if not isinstance(reply, AsyncGeneratorType):
        yield reply
        return
    try:
        yield _next(reply)  # until the request is accepted, so that a wrong one raises at the call
        yield ITERATES
        while (events := (yield _next(reply))) is not None:
            yield from events
    finally:
        loop.start(_close(reply))


def run(loop: LoopThread, steps: Steps) -> Any:
    """The reply, or an iterator. That has started already, so it cleans up even if nobody reads it."""
    items = _iterate(loop, steps)
    first = next(items)
    if first is ITERATES:
        return items
    items.close()
    return first


async def run_async(loop: LoopThread, steps: Steps) -> Any:
    items = _iterate_async(loop, steps)
    first = await anext(items)
    if first is ITERATES:
        return items
    await items.aclose()
    return first


def _iterate(loop: LoopThread, steps: Steps) -> Generator[Any, None, None]:
    with closing(steps):
        result = None
        while (step := _resume(steps, result)) is not None:
            if isinstance(step, Coroutine):
                result = loop.run(step)
            else:
                result = None
                yield step


async def _iterate_async(loop: LoopThread, steps: Steps) -> AsyncGenerator[Any, None]:
    with closing(steps):
        result = None
        while (step := _resume(steps, result)) is not None:
            if isinstance(step, Coroutine):
                result = await loop.run_async(step)
            else:
                result = None
                yield step


def _resume(steps: Steps, result: Any) -> Any:
    """The next step, or None after the last."""
    try:
        return steps.send(result)
    except StopIteration:
        return None


async def _next(stream: Stream) -> list[Json] | None:
    return await anext(stream, None)


async def _close(stream: "AsyncGeneratorType[list[Json], None]") -> None:
    if not stream.ag_running:  # a running one is being cancelled by an interrupt, which closes it
        await stream.aclose()


def _to_json(value: Any) -> Any:
    """Arrays, tensors, ranges, sets, pictures and the SDKs' models, as the plain values that they stand for."""
    if isinstance(value, Picture):
        return value.to_base64()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, range | set | frozenset):
        return list(value)
    raise TypeError(f"it has a value of the type {type(value).__name__}")
