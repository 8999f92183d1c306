"""`/v1/completions`: text or token ids in, alone or as a batch."""

import codecs
from typing import Any

from radix.tokens import unpack
from runtime.errors import InvalidRequestError
from runtime.front.job import Output
from runtime.prompt.conversation import Delta
from runtime.protocols.batch import Choice
from runtime.protocols.bodies import Count, refuse_fields
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.fields import collect_jobs, split_prompts
from runtime.protocols.openai.common import Completion, OpenAIBody, finish_reason
from runtime.protocols.replies import text_of, token_text
from runtime.scheduling.request import Logprob

_DEFAULT_MAX_TOKENS = 16


class _Body(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: Count | None = None
    best_of: int | None = None
    suffix: str | None = None


async def completions(call: Call) -> Json | Stream:
    body = await call.read(_Body)
    refuse_fields(body, "suffix")
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequestError("best_of: not supported by this server; ask for n choices with logprobs instead")
    reply_id = f"cmpl-{call.id}"
    prompts = split_prompts(body.prompt, "prompt")
    jobs = collect_jobs(
        body.to_job(
            call,
            reply_id if len(prompts) == 1 else f"{reply_id}-{index}",
            prompt,
            max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            top_logprobs=body.logprobs,
            score_from=1 if body.echo and body.logprobs is not None else None,
        )
        for index, prompt in enumerate(prompts)
    )
    completion, words = Completion(call, body, reply_id, "text_completion"), _Words(call, body)
    return completion.stream(jobs, words.update) if body.stream else await completion.whole(jobs, words.whole)


class _Cursor:
    """Counts the characters that a choice's tokens have spelt. A character may take several tokens."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        start = self.offset
        self.offset += len(self._decoder.decode(piece))
        return start


class _Words:
    """Words the choices of one reply. The first piece of each carries the echo."""

    def __init__(self, call: Call, body: _Body) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._body = body
        self._cursors: dict[int, _Cursor] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        return self._piece(choice, choice.deltas, choice.logprobs)

    def update(self, choice: Choice, output: Output) -> list[Json]:
        piece = self._piece(choice, output.deltas, output.logprobs)
        return [piece] if piece["text"] or piece["logprobs"] or output.finish else []

    def _piece(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob]) -> Json:
        echoes = self._body.echo and choice.index not in self._cursors
        cursor = self._cursors.get(choice.index) or self._cursors.setdefault(choice.index, _Cursor())
        prompt, echo = choice.job.prompt, ""
        if echoes:
            echo = self._tokenizer.decode(prompt) if isinstance(prompt, list) else str(prompt)
        columns = None
        if self._body.logprobs is not None:
            columns = {name: list[Any]() for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
            if echoes:
                first = int(unpack(choice.generation.prompt.tokens)[0])  # it follows nothing, so it has no logprob
                is_added = isinstance(prompt, str) and first in self._tokenizer.opening
                self._add(columns, cursor, first, None, is_spelt=not is_added)
                for each in choice.prompt_logprobs:
                    self._add(columns, cursor, each.token, each, is_spelt=True)
                cursor.offset = len(echo)
            skipped = self._tokenizer.special_ids if choice.job.skip_special_tokens else frozenset()
            for each in logprobs:
                self._add(columns, cursor, each.token, each, is_spelt=each.token not in skipped)
        text = echo + text_of(deltas)
        return {"index": choice.index, "text": text, "logprobs": columns, "finish_reason": finish_reason(choice)}

    def _add(self, columns: Json, cursor: _Cursor, token: int, score: Logprob | None, *, is_spelt: bool) -> None:
        piece = self._tokenizer.piece
        columns["tokens"].append(token_text(piece(token)))
        columns["token_logprobs"].append(score and score.logprob)
        columns["top_logprobs"].append(score and {token_text(piece(other)): logprob for other, logprob in score.top})
        columns["text_offset"].append(cursor.advance(piece(token) if is_spelt else b""))
