"""`Engine`: the server's routes as Python calls, with no HTTP.

The service lives on an event loop in a private thread, so callers need no loop, and may have one. An interrupt, or a
stream that is dropped, aborts its request. The core process ends with the `Engine`, at the latest when Python exits.
"""

import json
import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import AsyncGeneratorType
from typing import Any, Self

import msgspec

from radix.views.view import TreeView
from runtime import logs
from runtime.embedded.flags import to_config
from runtime.embedded.loop import LoopThread
from runtime.errors import InvalidRequestError
from runtime.front.service import Service
from runtime.http.tenants import Tenants
from runtime.protocols.anthropic import routes as anthropic
from runtime.protocols.call import Call, Handler, Json, Stream
from runtime.protocols.caller import DEFAULT_TENANT, parse_betas
from runtime.protocols.sglang.generate import generate


class Engine:
    """A model with its cache. The keywords are the flags of `python -m runtime`. Any thread may call it.

    The flags about HTTP (`host`, `port`, `ssl_*` and `allowed_origins`) have no effect, as nothing listens.
    It logs to the logger `radixserve`, whose level `log_level` sets if it is given.

    >>> with Engine(max_total_tokens=20000) as engine:
    ...     engine.generate("Once upon", {"temperature": 0, "max_new_tokens": 8})["text"]
    """

    def __init__(self, model_path: Any = None, **flags: Any) -> None:
        config = to_config(flags if model_path is None else flags | {"model_path": model_path})
        logs.share_with_host(config.log_level if "log_level" in flags else None)
        self._tenants = Tenants(config)
        self._loop = LoopThread()
        try:
            self._service = self._loop.run(Service.start(config, quotas=self._tenants.quotas))
        except BaseException:
            self._loop.stop()
            raise
        self._shutdown = weakref.finalize(self, self._loop.stop, self._service.close)
        if choice := self._service.info.rope_choice:
            logging.getLogger("radixserve").warning("%s", choice)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Json | list[Json] | None = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        return_logprob: bool | list[bool] = False,
        logprob_start_len: int | list[int] | None = None,
        top_logprobs_num: int | list[int] | None = None,
        return_text_in_logprobs: bool = False,
        rid: str | list[str] | None = None,
        cache_salt: str | list[str] | None = None,
        no_store: bool = False,
        tenant: str = DEFAULT_TENANT,
    ) -> Any:
        """`POST /generate`: a dict of `text`, `output_ids` and `meta_info`, or a list of them for a batch or n > 1.

        With `stream=True` it is an iterator of such dicts, each with all the output so far.
        """
        body = {
            "text": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "stream": stream,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "return_text_in_logprobs": return_text_in_logprobs,
            "rid": rid,
            "cache_salt": cache_salt,
            "no_store": no_store,
        }
        return self._call(generate, body, tenant)

    def messages(self, *, tenant: str = DEFAULT_TENANT, **params: Any) -> Any:
        """`POST /v1/messages`, with the keywords of the Anthropic SDK: a message, or an iterator of its events."""
        return self._call(anthropic.messages, *_from_sdk(params, tenant))

    def probe(self, *, tenant: str = DEFAULT_TENANT, **params: Any) -> Json:
        """The usage that `messages` would report for these keywords now. Nothing runs, and nothing is renewed."""
        usage: Json = self._call(anthropic.probe, *_from_sdk(params, tenant))
        return usage

    def stats(self) -> Json:
        """`GET /cache/stats`."""
        stats: Json = msgspec.to_builtins(self._loop.run(self._service.stats()))
        return stats

    def tree(self, tenant: str | None = None) -> TreeView:
        """The cache, or one tenant's part of it. It draws itself: as text in a terminal, as SVG in a notebook."""
        return self._loop.run(self._service.tree(tenant))

    def flush_cache(self) -> None:
        """Forget all KV and end all leases. Running requests go on."""
        self._loop.run(self._service.flush())

    def shutdown(self) -> None:
        """End the core process and free its memory. Requests that still run raise `EngineError`."""
        self._shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _call(self, handler: Handler, body: Json, tenant: str, betas: frozenset[str] = frozenset()) -> Any:
        # The body goes through JSON, so that a call gets exactly the checks and limits of its route.
        try:
            encoded = json.dumps(body, allow_nan=False, default=_to_json).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the request cannot be written as JSON: {error}") from None
        call = Call(service=self._service, caller=self._tenants.named(tenant), body=encoded, betas=betas)
        result = self._loop.run(handler(call))
        if not isinstance(result, AsyncGeneratorType):
            return result
        events = self._iterate(result)
        next(events)  # the placeholder
        return events

    def _iterate(self, stream: "AsyncGeneratorType[list[Json], None]") -> Iterator[Json]:
        """Yields a placeholder once the request is accepted, and then the events.

        `_call` takes the placeholder. So a wrong request raises at the call, and `finally` runs even if nobody reads.
        """
        try:
            self._loop.run(_next(stream))
            yield {}
            while (events := self._loop.run(_next(stream))) is not None:
                yield from events
        finally:
            self._loop.start(_close(stream))


async def _next(stream: Stream) -> list[Json] | None:
    return await anext(stream, None)


async def _close(stream: "AsyncGeneratorType[list[Json], None]") -> None:
    if not stream.ag_running:  # a running one is being cancelled by an interrupt, which closes it
        await stream.aclose()


def _from_sdk(params: Json, tenant: str) -> tuple[Json, str, frozenset[str]]:
    """Take out the keywords that the SDK sends as headers, and fold in its `extra_body`."""
    headers: Mapping[str, str] = params.pop("extra_headers", None) or {}
    betas: Iterable[str] = params.pop("betas", None) or ()
    values = [betas] if isinstance(betas, str) else list(betas)
    values += [value for name, value in headers.items() if name.lower() == "anthropic-beta"]
    extra_body = params.pop("extra_body", None) or {}
    return params | extra_body, tenant, parse_betas(values)


def _to_json(value: Any) -> Any:
    """Arrays, tensors, ranges, sets and the SDKs' models, as the lists and dicts that they stand for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, range | set | frozenset):
        return list(value)
    raise TypeError(f"it has a value of the type {type(value).__name__}")
