"""`/generate`, as SGLang has it. Each chunk of a stream holds all that its choice has produced so far."""

import asyncio
import time
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from radix.tokens import unpack
from runtime.errors import InvalidRequestError
from runtime.front.acceptance import StepCounter
from runtime.front.job import Job, Output
from runtime.images.sight import Blindness
from runtime.protocols.batch import Choice, submit
from runtime.protocols.bodies import Count, RequestId, first_given
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.images import decode_image
from runtime.protocols.raw_prompts import collect_jobs, count_prompts, is_batch, split_prompts
from runtime.protocols.replies import encoded, hits_by_source, notice_of, text_of, token_text
from runtime.protocols.sampling import Sampling, joined_salt, with_notices
from runtime.protocols.unsupported import Unsupported, is_given, refuse_unsupported
from runtime.scheduling.request import Logprob

_LARGE_CHUNK_VALUES = 4096
_PAUSE_PER_VALUE_S = 2e-6  # about ten times what it takes to send one
_LONGEST_PAUSE_S = 5.0
_TOKENS_PER_VALUE = 8  # a token without logprobs takes far less to send

T = TypeVar("T")


class _GenerateSampling(Sampling, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Count | None = 128  # null: to the end of the context
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    seed: int | None = None
    spaces_between_special_tokens: bool | None = None  # this and the next change no token, and are ignored
    stream_interval: int | None = None
    structural_tag: Unsupported = None
    custom_params: Unsupported = None


class _GenerateBody(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: Any = None  # an image or a list of them; in a batch, one image for all, or an entry for each prompt
    sampling_params: _GenerateSampling | list[_GenerateSampling] | None = None
    rid: RequestId | list[RequestId] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: Count | list[Count] | None = None
    return_text_in_logprobs: bool | None = None
    cache_salt: str | list[str] | None = None
    extra_key: str | list[str] | None = None
    no_store: bool | None = None
    token_ids_logprob: Unsupported = None
    custom_logit_processor: Unsupported = None
    session_params: Unsupported = None
    max_thinking_tokens: Unsupported = None
    return_hidden_states: Unsupported = None
    lora_path: Unsupported = None
    input_embeds: Unsupported = None
    audio_data: Unsupported = None
    video_data: Unsupported = None


async def generate(call: Call) -> Json | list[Json] | Stream:
    body, jobs, is_list = await _read(call)
    writer = _GenerateWriter(call, body, is_list)
    if body.stream:
        return _stream(call, jobs, writer)
    with await submit(call.service, jobs) as batch:
        await batch.finish()
    replies = await batch.write_choices(writer.whole)
    return replies if is_list else replies[0]


async def read_job(call: Call) -> Job:
    """What `generate` would run for a body with one prompt."""
    _, (job,), _ = await _read(call)
    return job


async def _read(call: Call) -> tuple[_GenerateBody, list[Job], bool]:
    """Also says whether the reply is a list."""
    body = await call.read(_GenerateBody)
    refuse_unsupported(body)
    given = body.input_ids if body.text is None else body.text
    if given is None or (body.text is not None and body.input_ids is not None):
        raise InvalidRequestError("give either text or input_ids")
    jobs = await call.compute(_jobs, call, body, given, passes=count_prompts(given))
    return body, jobs, is_batch(given) or jobs[0].n > 1


def _jobs(call: Call, body: _GenerateBody, given: str | list[Any]) -> list[Job]:
    prompts = split_prompts(given, "input_ids" if body.text is None else "text")
    jobs = (_job(call, body, prompt, index, len(prompts)) for index, prompt in enumerate(prompts))
    if is_given(body.image_data):
        entries = _image_entries(body.image_data, len(prompts)) if is_batch(given) else [("", body.image_data)]
        jobs = (_with_images(call, job, *entry) for job, entry in zip(jobs, entries, strict=True))
    return collect_jobs(call, jobs)


def _image_entries(image_data: Any, size: int) -> list[tuple[str, Any]]:
    """For each prompt of a batch: the rest of its images' path, and the images."""
    if not isinstance(image_data, list):
        return [("", image_data)] * size
    if len(image_data) != size:
        raise InvalidRequestError(f"image_data: expected one image, or a list of {size}, but got {len(image_data)}")
    return [(f".{index}", entry) for index, entry in enumerate(image_data)]


def _with_images(call: Call, job: Job, place: str, entry: Any) -> Job:
    if not is_given(entry):
        return job
    if isinstance(call.sight, Blindness):  # a raw prompt has no place for a line of text instead
        raise InvalidRequestError(f"image_data: this model cannot see images; {call.sight.reason or 'leave it out'}")
    path = f"image_data{place}"
    notices: list[str] = []
    if isinstance(entry, list):
        images = [decode_image(source, f"{path}.{number}", notices) for number, source in enumerate(entry)]
    else:
        images = [decode_image(entry, path, notices)]
    return with_notices(replace(job, images=tuple(images)), notices)


def _job(call: Call, body: _GenerateBody, prompt: str | list[int], index: int, size: int) -> Job:
    def own(name: str, value: T | list[T] | None) -> T | None:
        """A field is either one value for the whole batch, or a list with one for each prompt."""
        if isinstance(value, list) and len(value) != size:
            raise InvalidRequestError(f"{name}: expected one value, or a list of {size}, but got {len(value)}")
        return value[index] if isinstance(value, list) else value

    sampling = own("sampling_params", body.sampling_params) or _GenerateSampling()
    refuse_unsupported(sampling)
    job_id = own("rid", body.rid) or call.id
    if size > 1 and not isinstance(body.rid, list):
        job_id = f"{job_id}_{index}"
    has_logprobs = own("return_logprob", body.return_logprob)
    start = own("logprob_start_len", body.logprob_start_len)
    salt = joined_salt(own("cache_salt", body.cache_salt), own("extra_key", body.extra_key))
    top_logprobs = None
    score_from = None
    if has_logprobs:
        top_logprobs = own("top_logprobs_num", body.top_logprobs_num) or 0
        if start is not None and start >= 0:
            score_from = start + 1
    return sampling.job(
        call,
        job_id,
        prompt,
        seed=first_given(sampling.sampling_seed, sampling.seed),
        cache_salt=salt,
        no_store=body.no_store,
        max_new_tokens=first_given(sampling.max_new_tokens, call.context_length),
        min_new_tokens=sampling.min_new_tokens,
        top_logprobs=top_logprobs,
        score_from=score_from,
    )


async def _stream(call: Call, jobs: list[Job], writer: "_GenerateWriter") -> Stream:
    with await submit(call.service, jobs, _chunk_size) as batch:
        await batch.wait_for_refusal()
        yield []
        while updates := await batch.next():
            yield await batch.write_updates(updates, writer.update)
            # Chunks grow long. A pause after a long one leaves most of the event loop to other streams.
            size = sum(_chunk_size(choice, output) for choice, output in updates if not output.finish)
            if size > _LARGE_CHUNK_VALUES:
                await asyncio.sleep(min(size * _PAUSE_PER_VALUE_S, _LONGEST_PAUSE_S))


def _chunk_size(choice: Choice, output: Output) -> int:
    return len(choice.tokens) // _TOKENS_PER_VALUE + choice.num_logprobs


class _GenerateWriter:
    """Writes the choices of one reply as JSON."""

    def __init__(self, call: Call, body: _GenerateBody, is_list: bool) -> None:
        self.is_list = is_list
        self._tokenizer = call.service.codec.tokenizer if body.return_text_in_logprobs else None
        self._start_s = time.monotonic()
        self._takes_raw_json = call.takes_raw_json
        self._has_drafts = call.service.config.max_draft_tokens > 0
        # What has been written for each choice that has not finished. Each of its chunks repeats this.
        self._texts: dict[int, str] = {}
        self._columns: dict[int, dict[str, list[Any]]] = {}

    def whole(self, choice: Choice) -> Json:
        return self._reply(choice, text_of(choice.deltas))

    def update(self, choice: Choice, output: Output) -> list[Json]:
        text = self._texts.pop(choice.index, "") + text_of(output.deltas)
        if choice.finish is None:
            self._texts[choice.index] = text
        return [self._reply(choice, text)]

    def _reply(self, choice: Choice, text: str) -> Json:
        meta_info: Json = {
            "id": choice.job.id,
            "finish_reason": None,
            "prompt_tokens": choice.generation.num_prompt_tokens,
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.admission.cached_tokens,
            "cached_tokens_details": hits_by_source(choice.admission),
            "spec_verify_ct": choice.num_steps,
        }
        if choice.finish is not None:
            meta_info["finish_reason"] = _finish_reason(choice)
            meta_info["num_retractions"] = choice.finish.num_retractions
            meta_info["e2e_latency"] = time.monotonic() - self._start_s
            meta_info |= notice_of(choice.job)
            if self._has_drafts:
                meta_info |= _acceptance(choice.step_counter)
        if choice.job.params.top_logprobs is not None:
            meta_info |= self._logprobs(choice)
        reply: Json = {"text": text, "output_ids": choice.tokens.copy(), "meta_info": meta_info}
        if self.is_list:
            reply["index"] = choice.index
        return reply

    def _logprobs(self, choice: Choice) -> Json:
        columns = self._columns.pop(choice.index, None) or self._first_columns(choice)
        self._extend(columns, "output", choice.logprobs[len(columns["output_token_logprobs"]) :])
        if choice.finish is None:
            self._columns[choice.index] = columns
        return {name: column.copy() for name, column in columns.items()}

    def _first_columns(self, choice: Choice) -> dict[str, list[Any]]:
        # The list for the prompt opens with the token at logprob_start_len, which has no logprob.
        start = choice.job.params.score_from
        first = [] if start is None else unpack(choice.generation.prompt.inputs)[start - 1 : start].tolist()
        columns: dict[str, list[Any]] = {
            "input_token_logprobs": [self._entry(token, None) for token in first],
            "output_token_logprobs": [],
        }
        if choice.job.params.top_logprobs:
            columns["input_top_logprobs"] = [None] * len(first)
            columns["output_top_logprobs"] = []
        self._extend(columns, "input", choice.prompt_logprobs)
        return columns

    def _extend(self, columns: dict[str, list[Any]], side: str, logprobs: list[Logprob]) -> None:
        chosen = columns[f"{side}_token_logprobs"]
        tops = columns.get(f"{side}_top_logprobs")
        for each in logprobs:
            chosen.append(self._packed(self._entry(each.token, each.logprob)))
            if tops is not None:
                tops.append(self._packed([self._entry(*top) for top in each.top]))

    def _packed(self, value: list[Any]) -> object:
        return encoded(value) if self._takes_raw_json else value

    def _entry(self, token: int, logprob: float | None) -> list[Any]:
        text = token_text(self._tokenizer.piece(token)) if self._tokenizer else None
        return [logprob, token, text]


def _acceptance(counter: StepCounter) -> Json:
    acceptance = counter.acceptance()
    return {
        "spec_accept_rate": acceptance.rate,
        "spec_accept_length": acceptance.tokens_per_step,
        "spec_num_proposed_drafts": acceptance.drafted,
        "spec_num_correct_drafts": acceptance.accepted,
        "spec_correct_drafts_histogram": counter.histogram,
        # SGLang's earlier names for those two counts, which its clients still read.
        "spec_draft_token_num": acceptance.drafted,
        "spec_accept_token_num": acceptance.accepted,
    }


def _finish_reason(choice: Choice) -> Json:
    assert choice.finish is not None
    if choice.finish.reason == "abort":
        return {"type": "abort", "message": "the request was aborted"}
    if choice.finish.reason in ("length", "context"):
        return {"type": "length", "length": len(choice.tokens)}
    return {"type": "stop", "matched": choice.finish.matched}
