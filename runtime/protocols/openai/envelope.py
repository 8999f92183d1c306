"""What the replies of chat completions and completions share: their envelope, usage and finish reasons."""

import time
from collections.abc import Callable

from msgspec import DecodeError, Raw, json

from runtime.front.job import Job, Output
from runtime.prompt.conversation import CallStart, Conversation
from runtime.prompt.replies.parts import join_deltas
from runtime.prompt.tokenizer import Tokenizer
from runtime.protocols.batch import Choice, SizeOf, Submission, submit, update_size
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.openai.body import OpenAIBody, StreamOptions
from runtime.protocols.openai.prediction import prediction_usage
from runtime.protocols.replies import cache_usage, encoded, engine_usage, hits_by_source, notice_of, token_text

_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "context": "length", "abort": "abort"}


class Completion:
    """Runs the jobs of one reply, and wraps their choices in its envelope. The route says how to write a choice."""

    def __init__(self, call: Call, body: OpenAIBody, reply_id: str, kind: str) -> None:
        self._call = call
        self._body = body
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": call.model_name}

    async def whole(
        self, jobs: list[Job], write_choice: Callable[[Choice], Json], size_of: SizeOf = update_size
    ) -> Json:
        with await submit(self._call.service, jobs, size_of) as batch:
            await batch.finish()
        choices = await batch.write_choices(write_choice)
        return self._head | {"choices": choices, "usage": await self._usage(batch)} | self._extension(batch)

    async def stream(
        self,
        jobs: list[Job],
        write_update: Callable[[Choice, Output], list[Json]],
        size_of: SizeOf = update_size,
    ) -> Stream:
        options = self._body.stream_options or StreamOptions()
        head: Json = dict(self._head)
        if options.include_usage:
            head["usage"] = None
        with await submit(self._call.service, jobs, size_of) as batch:
            await batch.wait_for_refusal()
            yield []
            while updates := await batch.next():
                chunks = [head | {"choices": [each]} for each in await batch.write_updates(updates, write_update)]
                shows_usage = options.continuous_usage_stats or (options.include_usage and batch.finished)
                usage = {"usage": await self._usage(batch)} if shows_usage else {}
                if options.continuous_usage_stats:
                    chunks = [chunk | usage for chunk in chunks]
                if batch.finished:
                    chunks[-1] |= self._extension(batch)
                    if options.include_usage:
                        chunks.append(head | {"choices": []} | usage)
                yield chunks

    async def _usage(self, batch: Submission) -> Json:
        usage: Json = {
            "prompt_tokens": batch.num_prompt_tokens,
            "completion_tokens": batch.num_output_tokens,
            "total_tokens": batch.num_prompt_tokens + batch.num_output_tokens,
        }
        if not batch.finished:
            return usage
        firsts = [group[0] for group in batch.groups]
        first = firsts[0]
        if isinstance(first.job.prompt, Conversation):
            details = cache_usage(first.job, first.generation.prompt, first.admission)
            usage["engine"] = engine_usage(first.job, first.admission)
        else:
            details = {"cached_tokens": sum(each.admission.cached_tokens for each in firsts)}
            if notice := notice_of(first.job):
                usage["engine"] = notice
        return usage | {"prompt_tokens_details": details} | await prediction_usage(self._call.service, batch)

    def _extension(self, batch: Submission) -> Json:
        """Where SGLang's load client looks for the hit."""
        if not self._body.return_cached_tokens_details:
            return {}
        admissions = [group[0].admission for group in batch.groups]
        return {"sglext": {"cached_tokens_details": hits_by_source(*admissions)}}


def finish_reason(choice: Choice) -> str | None:
    if choice.finish is None:
        return None
    reason = _FINISH_REASONS[choice.finish.reason]
    if reason != "stop" or choice.job.conversation is None:
        return reason
    arguments = [part.text for part in join_deltas(choice.deltas) if part.kind is CallStart]
    if not all(map(_is_json, arguments)):
        return "length"  # the reason for which clients discard a call
    return "tool_calls" if arguments and choice.finish.reason == "stop" else reason


def prompt_logprobs(tokenizer: Tokenizer, choice: Choice, num_top: int) -> list[Raw | None]:
    """vLLM's form: for each token but the first, itself and the likeliest ones there, by their ids."""

    def entry(token: int, logprob: float, rank: int) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": token_text(tokenizer.piece(token))}

    positions: list[Raw | None] = [None]
    for score in choice.prompt_logprobs:
        entries = {score.token: entry(score.token, score.logprob, score.rank)}
        for rank, (token, logprob) in enumerate(score.top[:num_top], 1):
            entries[token] = entry(token, logprob, rank)
        positions.append(encoded(entries))
    return positions


def _is_json(text: str) -> bool:
    try:
        json.decode(text, type=Raw)
    except (DecodeError, RecursionError):
        return False
    return True
