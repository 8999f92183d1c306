"""`/v1/completions`: text or token ids in, alone or as a batch."""

import codecs
from typing import Annotated

import msgspec
from msgspec.structs import replace

from radix.tokens import unpack
from runtime.errors import InvalidRequestError
from runtime.front.job import Job, Output
from runtime.prompt.conversation import Delta
from runtime.prompt.tokenizer import Tokenizer
from runtime.protocols.batch import Choice, update_size
from runtime.protocols.bodies import MAX_ECHO_BYTES, Count
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.openai.body import OpenAIBody
from runtime.protocols.openai.envelope import Completion, finish_reason, prompt_logprobs
from runtime.protocols.raw_prompts import collect_jobs, count_prompts, split_prompts
from runtime.protocols.replies import encoded, text_of, token_text
from runtime.protocols.unsupported import Refused, Unsupported, refuse_unsupported
from runtime.scheduling.request import Logprob

_DEFAULT_MAX_TOKENS = 16


class _CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: Count | None = None
    best_of: int | None = None
    suffix: Annotated[str | None, Refused()] = None
    add_special_tokens: bool | None = None  # this and the rest are vLLM's
    prompt_logprobs: Count | None = None
    return_token_ids: bool | None = None
    thinking_token_budget: int | None = None
    prompt_embeds: Unsupported = None


async def completions(call: Call) -> Json | Stream:
    body = await call.read(_CompletionBody)
    refuse_unsupported(body)
    if body.thinking_token_budget not in (None, -1):
        raise InvalidRequestError("thinking_token_budget: a raw prompt has no reasoning to limit; send a chat")
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequestError("best_of: not supported by this server; ask for n choices with logprobs instead")
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequestError("prompt_logprobs: a stream has no place for them; use echo with logprobs instead")
    reply_id = body.reply_id(f"cmpl-{call.id}")
    jobs = await call.compute(_jobs, call, body, reply_id, passes=count_prompts(body.prompt))
    completion = Completion(call, body, reply_id, "text_completion")
    writer = _CompletionWriter(call, body)
    if body.stream:
        return completion.stream(jobs, writer.update, writer.size_of)
    return await completion.whole(jobs, writer.whole, writer.size_of)


def _jobs(call: Call, body: _CompletionBody, reply_id: str) -> list[Job]:
    prompts = split_prompts(body.prompt, "prompt")
    adds_tokens = isinstance(prompts[0], str) and call.service.codec.tokenizer.adds_tokens
    if body.add_special_tokens is False and adds_tokens:
        raise InvalidRequestError("add_special_tokens: false is not supported by this server; send token ids")
    num_top = max((count for count in (body.logprobs, body.prompt_logprobs) if count is not None), default=None)
    is_scored = body.prompt_logprobs is not None or (body.echo and body.logprobs is not None)
    each_job = (
        body.to_job(
            call,
            reply_id if len(prompts) == 1 else f"{reply_id}-{index}",
            prompt,
            max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            top_logprobs=num_top,
            score_from=1 if is_scored else None,
        )
        for index, prompt in enumerate(prompts)
    )
    jobs = collect_jobs(call, each_job)
    if body.echo or body.return_token_ids:
        _check_echo(call, jobs, "echo" if body.echo else "return_token_ids")
    return [replace(job, reply_id=reply_id) for job in jobs]


def _check_echo(call: Call, jobs: list[Job], field: str) -> None:
    """Each choice repeats its prompt, and a token id of a few digits may stand for a long text."""
    size_bytes = 0
    for job in jobs:
        if isinstance(job.prompt, list) and len(job.prompt) >= call.context_length:
            continue  # it will be refused as too long
        size_bytes += max(job.n, 1) * len(msgspec.json.encode(_prompt_text(call.service.codec.tokenizer, job)))
        if size_bytes > MAX_ECHO_BYTES:
            raise InvalidRequestError(
                f"{field}: the prompts, repeated for each choice, may take {MAX_ECHO_BYTES // 2**20} MiB; "
                "lower n, or send the batch in parts"
            )


def _prompt_text(tokenizer: Tokenizer, job: Job) -> str:
    return tokenizer.decode(job.prompt) if isinstance(job.prompt, list) else str(job.prompt)


class _Progress:
    """How much of one choice has been written."""

    def __init__(self, echo: str) -> None:
        self.echo_length = len(echo)
        self.text_length = 0
        self.num_tokens = 0


class _CompletionWriter:
    """Writes the choices of one reply as JSON. The first piece of each choice carries the echo."""

    def __init__(self, call: Call, body: _CompletionBody) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._body = body
        self._progress: dict[int, _Progress] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        whole = self._piece(choice, choice.tokens, choice.deltas)
        if self._body.prompt_logprobs is not None:
            whole["prompt_logprobs"] = prompt_logprobs(self._tokenizer, choice, self._body.prompt_logprobs)
        return whole

    def update(self, choice: Choice, output: Output) -> list[Json]:
        piece = self._piece(choice, output.tokens, output.deltas)
        has_logprobs = piece["logprobs"] and piece["logprobs"]["tokens"]
        return [piece] if piece["text"] or has_logprobs or self._body.return_token_ids or output.finish else []

    def size_of(self, choice: Choice, output: Output) -> int:
        repeats_prompt = (self._body.echo or self._body.return_token_ids) and choice.index not in self._progress
        num_echoed = choice.generation.num_prompt_tokens if repeats_prompt else 0
        return num_echoed + update_size(choice, output)

    def _piece(self, choice: Choice, tokens: list[int], deltas: list[Delta]) -> Json:
        is_first = choice.index not in self._progress
        echoes = self._body.echo and is_first
        echo = _prompt_text(self._tokenizer, choice.job) if echoes else ""
        ids = {"token_ids": tokens} if self._body.return_token_ids else {}
        if is_first:
            self._progress[choice.index] = _Progress(echo)
            if ids:
                ids["prompt_token_ids"] = unpack(choice.generation.prompt.inputs).tolist()
        text = text_of(deltas)
        columns: Json | None = None
        if self._body.logprobs is not None:
            columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if echoes:
                self._add_prompt(columns, choice, echo)
            self._add_output(columns, choice, tokens, text)
        piece = {"index": choice.index, "text": echo + text, "logprobs": columns} | ids
        return piece | {"finish_reason": finish_reason(choice)}

    def _add_prompt(self, columns: Json, choice: Choice, echo: str) -> None:
        tokenizer = self._tokenizer
        tokens = unpack(choice.generation.prompt.inputs).tolist()
        scores = [None, *choice.prompt_logprobs]  # the first token follows nothing, so it has no logprob
        num_added = len(tokenizer.opening) if isinstance(choice.job.prompt, str) else 0  # BOS is not in the text
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset = 0
        for position, (token, score) in enumerate(zip(tokens, scores, strict=False)):  # an abort leaves fewer scores
            piece = tokenizer.piece(token)
            if position == num_added and tokenizer.pads_first_word and not echo.startswith(" "):
                piece = piece.removeprefix(b" ")  # SentencePiece's own space is not in the text either
            self._add(columns, piece, min(offset, len(echo)), score)
            if position >= num_added:
                offset += len(decoder.decode(piece))

    def _add_output(self, columns: Json, choice: Choice, tokens: list[int], text: str) -> None:
        progress = self._progress[choice.index]
        progress.text_length += len(text)
        is_final = choice.finish is not None
        for token in choice.aligner.feed(tokens, text, final=is_final):
            offset = progress.echo_length + token.text_offset
            self._add_textless(columns, choice, token.position, offset)
            self._add(columns, token.piece, offset, choice.logprobs[token.position])
            progress.num_tokens = token.position + 1
        if is_final:
            self._add_textless(columns, choice, len(choice.tokens), progress.echo_length + progress.text_length)

    def _add_textless(self, columns: Json, choice: Choice, end: int, offset: int) -> None:
        """Classifiers and scoring tools count on an entry for each position, so even EOS has one."""
        for score in choice.logprobs[self._progress[choice.index].num_tokens : end]:
            self._add(columns, self._tokenizer.piece(score.token), offset, score)

    def _add(self, columns: Json, piece: bytes, offset: int, score: Logprob | None) -> None:
        text = token_text(piece)
        columns["tokens"].append(text)
        columns["text_offset"].append(offset)
        columns["token_logprobs"].append(score.logprob if score else None)
        columns["top_logprobs"].append(encoded(self._alternatives(text, score)) if score else None)

    def _alternatives(self, text: str, score: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one, by their text. One whose text is taken goes by its id."""
        alternatives = {}
        for token, logprob in score.top[: self._body.logprobs]:
            key = text
            if token != score.token:
                key = token_text(self._tokenizer.piece(token))
                if key == text or key in alternatives:
                    key = f"token_id:{token}"
            alternatives[key] = logprob
        alternatives[text] = score.logprob
        return alternatives
