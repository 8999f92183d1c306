"""What the routes keep of their responses, for `previous_response_id`, `item_reference` and `GET`.

The database has a thread of its own, which the tenants take in turns. A disk that fails costs no reply: that is then
not stored, and says so.
"""

import asyncio
import logging
import re
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import json

from runtime.config import Config
from runtime.errors import EngineError, InvalidRequestError
from runtime.front.concurrency import WorkLimit
from runtime.protocols.bodies import FEWER_IMAGE_BYTES, MAX_BODY_BYTES, decode
from runtime.protocols.call import Json
from runtime.protocols.responses.conventions import PreviousResponseError
from runtime.protocols.responses.database import Database, StoredItem, Tables
from runtime.protocols.responses.items import type_of
from runtime.protocols.responses.request import Inputs, ResponsesBody

log = logging.getLogger("radixserve")

T = TypeVar("T")

DISK_TIMEOUT_S = 10.0
_SWEEP_S = 3600.0
_DAY_S = 86400
_OWN_THOUGHT = re.compile("rs_[0-9a-f]{24}")


class ResponseStore:
    def __init__(self, config: Config, count_tenants: Callable[[], int]) -> None:
        ttl_s = config.response_store_days * _DAY_S * config.ttl_scale
        uses_disk = config.response_store_mb and not config.disable_radix_cache
        self._database = Database(config.cache_dir if uses_disk else None, ttl_s)
        self._max_bytes = config.response_store_mb * 10**6
        self._count_tenants = count_tenants
        self._thread = ThreadPoolExecutor(1, "responses")
        self._turns = WorkLimit(total=1, per_tenant=1)

    async def save(self, tenant: str, response: Json, inputs: Inputs) -> str | None:
        """Returns a notice if the response could not be stored."""
        if not self._max_bytes:
            return "the response was not stored, because --response-store-mb is 0"
        share_bytes = self._max_bytes // self._count_tenants()

        def add(tables: Tables) -> bool:
            given = [*inputs.inherited, *inputs.own]
            items = [_stored(item) for item in (*given, *map(_without_logprobs, response["output"]))]
            return tables.add(tenant, response["id"], json.encode(response), items, len(given), share_bytes)

        try:
            fits = await self._run(tenant, add, creates=True)
        except EngineError:
            return "the response was not stored, because the server's disk has failed"
        return None if fits else "the response was not stored: it is over this tenant's share of --response-store-mb"

    async def response(self, tenant: str, id: str) -> bytes | None:
        return await self._run(tenant, lambda tables: tables.response(tenant, id))

    async def delete(self, tenant: str, id: str) -> bool:
        return await self._run(tenant, lambda tables: tables.delete(tenant, id))

    async def input_items(self, tenant: str, id: str) -> list[tuple[str, Json]] | None:
        """Each with a name that stands for its place in the conversation."""

        def read(tables: Tables) -> list[tuple[str, Json]] | None:
            rows = tables.conversation(tenant, id, with_output=False)
            if rows is None:
                return None
            return [(key[:12].hex(), json.decode(body)) for key, body in rows]

        return await self._run(tenant, read)

    async def resolve(self, tenant: str, body: ResponsesBody) -> Inputs:
        """A body that needs nothing stored never waits for the disk."""
        previous_id = body.previous_response_id
        own = body.input_items
        references = {index: str(item.get("id")) for index, item in enumerate(own) if _needs_original(item)}
        if not (previous_id or references):
            return Inputs([], own)

        def read(tables: Tables) -> Inputs:
            rows = tables.conversation(tenant, previous_id, with_output=True) if previous_id else []
            if rows is None:
                raise PreviousResponseError(
                    f"previous_response_id: the response {previous_id!r} was not found. It has expired, was deleted, "
                    "or was never stored; send the whole conversation as input"
                )
            originals = tables.items(tenant, dict.fromkeys(references.values()), MAX_BODY_BYTES)
            found = {index: originals[id] for index, id in references.items() if id in originals}
            items = _decode_all([*found.values(), *(text for _, text in rows)])
            resolved = dict(zip(found, items, strict=False))
            for index, id in references.items():
                if index not in resolved and type_of(own[index]) == "item_reference":
                    raise InvalidRequestError(f"input.{index}.id: no item {id[:80]!r} is stored; send the item itself")
            return Inputs(items[len(found) :], [resolved.get(index, item) for index, item in enumerate(own)])

        return await self._run(tenant, read)

    async def keep_sweeping(self) -> None:
        """Expired text leaves the disk even if no request comes."""
        while True:
            with suppress(EngineError):  # it has been logged
                await self._run(None, lambda _: None)
            await asyncio.sleep(_SWEEP_S)

    async def _run(self, tenant: str | None, work: Callable[[Tables], T], *, creates: bool = False) -> T:
        def start() -> asyncio.Future[T]:
            return asyncio.get_running_loop().run_in_executor(self._thread, self._database.transact, work, creates)

        try:
            async with asyncio.timeout(DISK_TIMEOUT_S):
                return await self._turns.run(tenant, start)
        except (sqlite3.Error, OSError) as error:  # a timeout is one too
            log.warning("the store of responses has failed: %s", str(error) or "it does not answer")
            raise EngineError("the store of responses has failed; the server's log says why") from None


def _needs_original(item: Json) -> bool:
    """Whether to look an item up in the store: a reference, or our reasoning that has come back without its text."""
    if type_of(item) != "reasoning":
        return type_of(item) == "item_reference"
    has_text = item.get("content") or item.get("encrypted_content")
    return not has_text and _OWN_THOUGHT.fullmatch(str(item.get("id"))) is not None


def _decode_all(texts: list[bytes]) -> list[Json]:
    """What is stored is held to the limits of a body, since a small request can refer to any amount of it."""
    if (size := sum(map(len, texts))) > MAX_BODY_BYTES:
        raise InvalidRequestError(
            f"the stored items: at most {MAX_BODY_BYTES:,} bytes are allowed, but there are {size:,}; "
            f"send the conversation as input, and {FEWER_IMAGE_BYTES}"
        )
    return decode(b"[%b]" % b",".join(texts), list[dict[str, Any]], "the stored items")


def _stored(item: Json) -> StoredItem:
    id = item.get("id")
    return StoredItem(id if isinstance(id, str) else None, json.encode(item))


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
