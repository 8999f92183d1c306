"""The routes that make a response. Streamed or not, it has the same items, status and usage."""

import asyncio
import itertools
import time

from msgspec import to_builtins

from runtime.errors import InvalidRequestError, NonFiniteError, RadixserveError
from runtime.front.job import Comparison, Job, Output
from runtime.protocols.batch import Choice, Submission, submit
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.replies import cache_usage, engine_usage, refuse_if_aborted
from runtime.protocols.responses.output import OutputWriter, event
from runtime.protocols.responses.request import Inputs, ResponsesBody, Translation, translate
from runtime.protocols.responses.store import ResponseStore
from runtime.protocols.responses.truncation import truncate
from runtime.protocols.sampling import with_notices

KEEP_ALIVE_S = 5.0


async def create(store: ResponseStore, call: Call) -> Json | Stream:
    body, inputs, translation = await read(store, call)
    response = _Response(store, call, body, inputs, translation)
    return response.stream() if body.stream else await response.whole()


async def count_tokens(store: ResponseStore, call: Call) -> Json:
    _, _, translation = await read(store, call)
    await call.compute(call.check_size_for_counting, translation.job)
    return {"object": "response.input_tokens", "input_tokens": await call.service.count_tokens(translation.job)}


async def compact(call: Call) -> None:
    raise InvalidRequestError("this server does not compact; ask the model for a summary in an ordinary request")


async def read(store: ResponseStore, call: Call) -> tuple[ResponsesBody, Inputs, Translation]:
    service = call.service
    body = await call.read(ResponsesBody)
    inputs = await store.resolve(call.caller.tenant, body)
    arguments = call, body, inputs, call.context_length
    if inputs.inherited or inputs.own != body.input_items:  # then the size of the body says nothing of the work
        translation = await service.in_worker(call.caller.tenant, translate, *arguments)
    else:
        translation = await call.compute(translate, *arguments)
    if body.truncation == "auto":
        translation = translation._replace(job=await truncate(service, translation.job))
    return body, inputs, translation


class _Response:
    """Runs the job of one response, and wraps its items in the envelope."""

    def __init__(
        self, store: ResponseStore, call: Call, body: ResponsesBody, inputs: Inputs, translation: Translation
    ) -> None:
        self._store = store
        self._service = call.service
        self._body = body
        self._inputs = inputs
        self._job = translation.job
        self._start = _envelope(call, body, translation)
        seals_thoughts = body.includes("reasoning.encrypted_content")
        self._writer = OutputWriter(translation.toolbox, call.service.codec.tokenizer, seals_thoughts=seals_thoughts)
        self._sequence_numbers = itertools.count()

    async def whole(self) -> Json:
        with await submit(self._service, [self._job]) as batch:
            await batch.finish()
        (choice,) = batch.choices
        everything = Output(index=0, tokens=choice.tokens, deltas=choice.deltas, finish=choice.finish)
        await batch.write_updates([(choice, everything)], self._write)
        return await self._end(choice)

    async def stream(self) -> Stream:
        with await submit(self._service, [self._job]) as batch:
            await batch.wait_for_refusal()
            yield []
            yield self._numbered(event("created", response=self._start), event("in_progress", response=self._start))
            try:
                while not batch.finished:
                    yield self._numbered(*await self._next_events(batch))
                response = await self._end(batch.choices[0])
            except RadixserveError as error:
                response = self._failure(error)
        yield self._numbered(event(response["status"], response=response))

    async def _next_events(self, batch: Submission) -> list[Json]:
        """Silence is filled with an event, because Codex takes a stream that has only comments for a dead one."""
        deadline = asyncio.get_running_loop().time() + KEEP_ALIVE_S
        events: list[Json] = []
        while not (events or batch.finished):
            try:
                async with asyncio.timeout_at(deadline):
                    updates = await batch.next()
            except TimeoutError:
                return [event("in_progress", response=self._start)]
            events = await batch.write_updates(updates, self._write)
        return events

    def _write(self, choice: Choice, output: Output) -> list[Json]:
        refuse_if_aborted(output.finish)  # before any item is closed, since a client may act on that
        return [] if self._body.only_fills_cache else self._writer.write(choice, output)

    def _numbered(self, *events: Json) -> list[Json]:
        return [each | {"sequence_number": next(self._sequence_numbers)} for each in events]

    async def _end(self, choice: Choice) -> Json:
        """The response is stored before the client hears of its end, so the next request finds it."""
        assert choice.finish is not None
        items = self._writer.items
        is_cut = choice.finish.reason in ("length", "context") and not self._body.only_fills_cache
        response = self._start | {"output": items, "usage": _usage(self._job, choice)}
        # An agent tells the model of a function's broken arguments, and goes on. It never gets a broken custom call.
        if is_cut or any((item["type"], item["status"]) == ("custom_tool_call", "incomplete") for item in items):
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._job.compare_with:
            response["prompt_cache_diagnostics"] = _diagnostics(choice.admission.comparison)
        if response["store"] and (notice := await self._store.save(self._job.tenant, response, self._inputs)):
            return response | {"store": False, "usage": _usage(with_notices(self._job, [notice]), choice)}
        return response

    def _failure(self, error: RadixserveError) -> Json:
        """Codex sends the request again after a `server_error`, and not after an `invalid_prompt`."""
        code = "invalid_prompt" if isinstance(error, InvalidRequestError | NonFiniteError) else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}, "store": False}
        return self._start | failure | {"output": self._writer.items}


def _envelope(call: Call, body: ResponsesBody, translation: Translation) -> Json:
    """The response as it starts. A tool that was left out is not repeated, nor stored: it may hold a secret."""
    return {
        "id": translation.job.id,
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": call.model_name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "background": False,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": body.previous_response_id,
        "prompt_cache_key": body.prompt_cache_key,
        "reasoning": to_builtins(body.reasoning),
        "store": body.asks_to_store,
        "temperature": body.temperature,
        "text": {"format": {"type": "text"}} | to_builtins(body.text or {}),
        "tool_choice": to_builtins(body.tool_choice or "auto"),
        "tools": translation.tools,
        "top_logprobs": body.top_logprobs,
        "top_p": body.top_p,
        "truncation": body.truncation or "disabled",
    }


def _usage(job: Job, choice: Choice) -> Json:
    num_input_tokens = choice.generation.num_prompt_tokens
    details = cache_usage(job, choice.generation.prompt, choice.admission)
    return {
        "input_tokens": num_input_tokens,
        "input_tokens_details": {"cache_write_tokens": 0} | details,
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"reasoning_tokens": choice.generation.choices[0].num_reasoning_tokens},
        "total_tokens": num_input_tokens + len(choice.tokens),
        "engine": engine_usage(job, choice.admission),
    }


def _diagnostics(comparison: Comparison | None) -> Json:
    if comparison is None:
        return {"type": "cache_hit"}
    if comparison.type == "previous_message_not_found":
        return {"type": "comparison_response_not_found"}
    if comparison.type == "unavailable":
        return {"type": "unavailable"}
    reason = "tools_changed" if comparison.type == "tools_changed" else "input_changed"
    return {"type": "cache_miss", "reason": reason, "cache_missed_tokens": comparison.cache_missed_input_tokens or 0}
