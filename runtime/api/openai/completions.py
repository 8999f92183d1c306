"""`/v1/completions`: text or token ids in, alone or as a batch."""

from collections import Counter
from collections.abc import Sequence

from radix.tokens import unpack
from runtime.api.batch import Choice, text_of, token_text
from runtime.api.bodies import Count, refuse_fields
from runtime.api.call import Call, Json, Stream
from runtime.api.fields import split_prompts
from runtime.api.openai.common import Completion, OpenAIBody, finish_reason
from runtime.engine.job import Output
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Delta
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
    jobs = [
        body.to_job(
            call,
            reply_id if len(prompts) == 1 else f"{reply_id}-{index}",
            prompt,
            max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            top_logprobs=body.logprobs,
            score_from=1 if body.echo and body.logprobs is not None else None,
        )
        for index, prompt in enumerate(prompts)
    ]
    completion, words = Completion(call, body, reply_id, "text_completion"), _Words(call, body)
    return completion.stream(jobs, words.update) if body.stream else await completion.whole(jobs, words.whole)


class _Words:
    """Words the choices of one reply. The first piece of each carries the echo."""

    def __init__(self, call: Call, body: _Body) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._body = body
        self._started: set[int] = set()
        self._offsets: Counter[int] = Counter()  # of each choice's next token, in characters

    def whole(self, choice: Choice) -> Json:
        return self._piece(choice, choice.deltas, choice.logprobs)

    def update(self, choice: Choice, output: Output) -> list[Json]:
        piece = self._piece(choice, output.deltas, output.logprobs)
        return [piece] if piece["text"] or piece["logprobs"] or output.finish else []

    def _piece(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob]) -> Json:
        text, unscored = text_of(deltas), []
        if self._body.echo and choice.index not in self._started:
            self._started.add(choice.index)
            prompt = choice.job.prompt
            text = (self._tokenizer.decode(prompt) if isinstance(prompt, list) else str(prompt)) + text
            unscored = unpack(choice.generation.prompt.tokens)[:1].tolist()
            logprobs = choice.prompt_logprobs + logprobs
        return {
            "index": choice.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(choice, unscored, logprobs),
            "finish_reason": finish_reason(choice),
        }

    def _logprobs(self, choice: Choice, unscored: Sequence[int], logprobs: list[Logprob]) -> Json:
        """`unscored` is the prompt's first token, which follows nothing and so has no logprob."""
        tokens = [self._text(token) for token in (*unscored, *(each.token for each in logprobs))]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += len(token)
        tops = [{self._text(token): logprob for token, logprob in each.top} for each in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [None] * len(unscored) + [each.logprob for each in logprobs],
            "top_logprobs": [None] * len(unscored) + tops,
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return token_text(self._tokenizer.piece(token))
