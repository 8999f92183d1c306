"""`/v1/completions`: text or token ids in, alone or as a batch."""

import codecs

from radix.tokens import unpack
from runtime.errors import InvalidRequestError
from runtime.front.job import Output
from runtime.prompt.conversation import Delta
from runtime.protocols.batch import Choice
from runtime.protocols.bodies import Count, refuse_fields
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.openai.common import Completion, OpenAIBody, finish_reason
from runtime.protocols.prompts import collect_jobs, split_prompts
from runtime.protocols.replies import text_of, token_text
from runtime.scheduling.request import Logprob

_DEFAULT_MAX_TOKENS = 16


class _CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: Count | None = None
    best_of: int | None = None
    suffix: str | None = None


async def completions(call: Call) -> Json | Stream:
    body = await call.read(_CompletionBody)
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
    completion = Completion(call, body, reply_id, "text_completion")
    writer = _CompletionWriter(call, body)
    if body.stream:
        return completion.stream(jobs, writer.update)
    return await completion.whole(jobs, writer.whole)


class _Cursor:
    """Counts the characters that a choice's tokens have spelt. A character may take several tokens."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        """Move past a token's bytes. Returns the offset at which the token starts."""
        start = self.offset
        self.offset += len(self._decoder.decode(piece))
        return start


class _CompletionWriter:
    """Writes the choices of one reply as JSON. The first piece of each choice carries the echo."""

    def __init__(self, call: Call, body: _CompletionBody) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._body = body
        self._cursors: dict[int, _Cursor] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        return self._piece(choice, choice.deltas, choice.logprobs)

    def update(self, choice: Choice, output: Output) -> list[Json]:
        piece = self._piece(choice, output.deltas, output.logprobs)
        return [piece] if piece["text"] or piece["logprobs"] or output.finish else []

    def _piece(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob]) -> Json:
        is_first_piece = choice.index not in self._cursors
        if is_first_piece:
            self._cursors[choice.index] = _Cursor()
        echo = self._prompt_text(choice) if self._body.echo and is_first_piece else None
        return {
            "index": choice.index,
            "text": (echo or "") + text_of(deltas),
            "logprobs": None if self._body.logprobs is None else self._logprobs(choice, echo, logprobs),
            "finish_reason": finish_reason(choice),
        }

    def _prompt_text(self, choice: Choice) -> str:
        prompt = choice.job.prompt
        return self._tokenizer.decode(prompt) if isinstance(prompt, list) else str(prompt)

    def _logprobs(self, choice: Choice, echo: str | None, logprobs: list[Logprob]) -> Json:
        """Four lists, each with an entry for every token. With an echo, the prompt's tokens come first."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        cursor = self._cursors[choice.index]
        if echo is not None:
            first = int(unpack(choice.generation.prompt.tokens)[0])  # it follows nothing, so it has no logprob
            is_added_bos = isinstance(choice.job.prompt, str) and first in self._tokenizer.opening
            self._add(columns, cursor, first, None, is_in_text=not is_added_bos)
            for each in choice.prompt_logprobs:
                self._add(columns, cursor, each.token, each, is_in_text=True)
            cursor.offset = len(echo)
        skipped = self._tokenizer.special_ids if choice.job.skip_special_tokens else frozenset()
        for each in logprobs:
            self._add(columns, cursor, each.token, each, is_in_text=each.token not in skipped)
        return columns

    def _add(self, columns: Json, cursor: _Cursor, token: int, score: Logprob | None, *, is_in_text: bool) -> None:
        piece = self._tokenizer.piece
        columns["tokens"].append(token_text(piece(token)))
        columns["text_offset"].append(cursor.advance(piece(token) if is_in_text else b""))
        if score is None:
            columns["token_logprobs"].append(None)
            columns["top_logprobs"].append(None)
        else:
            columns["token_logprobs"].append(score.logprob)
            columns["top_logprobs"].append({token_text(piece(other)): logprob for other, logprob in score.top})
