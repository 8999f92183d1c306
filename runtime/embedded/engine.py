"""`Engine`: the server's routes as Python calls, with no HTTP.

The service lives on an event loop in a private thread, so callers need no loop, and may have one. An interrupt, a
cancelled task or an iterator that is dropped aborts its requests. The core process ends with the `Engine`, at the
latest when Python exits.
"""

import logging
import weakref
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from radix.views.view import TreeView
from runtime import logs
from runtime.embedded.arguments import Batch, for_generate, for_messages, from_sdk
from runtime.embedded.batch import BatchCall
from runtime.embedded.calls import Arguments, Steps, one_call, run, run_async
from runtime.embedded.feeder import Feeder, Route
from runtime.embedded.flags import to_config
from runtime.embedded.loop import LoopThread
from runtime.front.service import Service
from runtime.http.tenants import Tenants
from runtime.protocols.anthropic import routes as anthropic
from runtime.protocols.call import Call, Json
from runtime.protocols.caller import DEFAULT_TENANT
from runtime.protocols.sglang import generate as sglang

_GENERATE = Route(sglang.generate, sglang.read_job, "prompt", numbers_replies=True)
_MESSAGES = Route(anthropic.messages, anthropic.read_job, "chat")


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
        self._service.waits_for_room = True
        self._shutdown = weakref.finalize(self, self._loop.stop, self._service.close)
        if choice := self._service.info.rope_choice:
            logging.getLogger("radixserve").warning("%s", choice)

    def generate(
        self,
        prompt: str | Iterable[str] | None = None,
        sampling_params: Json | Iterable[Json] | None = None,
        input_ids: Any = None,
        *,
        image_data: Any = None,
        stream: bool = False,
        return_logprob: bool | Iterable[bool] = False,
        logprob_start_len: int | Iterable[int] | None = None,
        top_logprobs_num: int | Iterable[int] | None = None,
        return_text_in_logprobs: bool = False,
        rid: str | Iterable[str] | None = None,
        cache_salt: str | Iterable[str] | None = None,
        no_store: bool = False,
        tenant: str = DEFAULT_TENANT,
        progress: bool = True,
    ) -> Any:
        """`POST /generate`: a dict of `text`, `output_ids` and `meta_info`, or a list of them for n > 1.

        A list of any number of prompts gives a list, and an iterator gives an iterator, both in order. Settings may
        then have one value for each prompt. With `stream=True` it is an iterator of dicts with all the output so far.

        `image_data` has an image for each of the model's placeholders in the prompt: a PIL image, the bytes of a file,
        base64 or a data URL. Several go in a list. Several prompts share one image, or have an entry each in a list.
        """
        body = {
            "text": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "image_data": image_data,
            "stream": stream,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "return_text_in_logprobs": return_text_in_logprobs,
            "rid": rid,
            "cache_salt": cache_salt,
            "no_store": no_store,
        }
        return run(self._loop, self._steps(_GENERATE, for_generate(body, tenant), progress))

    async def async_generate(
        self,
        prompt: str | Iterable[str] | None = None,
        sampling_params: Json | Iterable[Json] | None = None,
        input_ids: Any = None,
        *,
        image_data: Any = None,
        stream: bool = False,
        return_logprob: bool | Iterable[bool] = False,
        logprob_start_len: int | Iterable[int] | None = None,
        top_logprobs_num: int | Iterable[int] | None = None,
        return_text_in_logprobs: bool = False,
        rid: str | Iterable[str] | None = None,
        cache_salt: str | Iterable[str] | None = None,
        no_store: bool = False,
        tenant: str = DEFAULT_TENANT,
        progress: bool = True,
    ) -> Any:
        """`generate` for any asyncio loop. Where that returns an iterator, this returns an async one."""
        body = {
            "text": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "image_data": image_data,
            "stream": stream,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "return_text_in_logprobs": return_text_in_logprobs,
            "rid": rid,
            "cache_salt": cache_salt,
            "no_store": no_store,
        }
        return await run_async(self._loop, self._steps(_GENERATE, for_generate(body, tenant), progress))

    def messages(self, *, tenant: str = DEFAULT_TENANT, progress: bool = True, **params: Any) -> Any:
        """`POST /v1/messages`, with the keywords of the Anthropic SDK: a message, or an iterator of its events.

        `messages` may also be a list or an iterator of chats, which gives one of replies. A chat is a list of messages,
        or a dict of its own keywords, `messages` among them.

        An image may also be `{"type": "image", "image": ...}`, with a PIL image or the bytes of a file.
        """
        return run(self._loop, self._steps(_MESSAGES, for_messages(params | {"tenant": tenant}), progress))

    async def async_messages(self, *, tenant: str = DEFAULT_TENANT, progress: bool = True, **params: Any) -> Any:
        """`messages` for any asyncio loop. Where that returns an iterator, this returns an async one."""
        return await run_async(self._loop, self._steps(_MESSAGES, for_messages(params | {"tenant": tenant}), progress))

    def probe(self, *, tenant: str = DEFAULT_TENANT, **params: Any) -> Json:
        """The usage that `messages` would report for these keywords now. Nothing runs, and nothing is renewed."""
        usage: Json = self._loop.run(anthropic.probe(self._call(from_sdk(params | {"tenant": tenant}))))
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

    def _steps(self, route: Route, work: Arguments | Batch, shows_progress: bool) -> Steps:
        if isinstance(work, Arguments):
            if work.has_pictures:
                work = yield work.with_pictures_written()
            yield from one_call(self._loop, route.handler, self._call(work))
            return
        # One item waits behind each that runs, so that no row stays empty while the next is tokenized.
        feeder = Feeder(route, self._call, width=2 * self._service.max_running_requests)
        yield from BatchCall(feeder, work, shows_progress=shows_progress).steps(self._loop)

    def _call(self, arguments: Arguments) -> Call:
        caller = self._tenants.named(arguments.tenant)
        service = self._service
        return Call(service=service, sight=service.sight, caller=caller, body=arguments.encode(), betas=arguments.betas)
