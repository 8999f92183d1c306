"""Turns a job into a request for the core: checked, tokenized, and with its settings fitted to the model.

This work grows with the prompt, so the service runs it in worker threads.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from radix.tokens import pack, unpack
from runtime.config import Config
from runtime.errors import InvalidRequestError, PromptTooLongError
from runtime.front.checks import check_job, check_token_ids
from runtime.front.job import Job
from runtime.images.sight import Blindness, Sight
from runtime.model.config import ModelConfig
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Image, Prompt
from runtime.prompt.grammars.constraints import with_bans, with_endings
from runtime.prompt.images import images_in
from runtime.scheduling.request import PromptImage, Request, SamplingParams


def load_codec(config: Config, folder: Path, sight: Sight | Blindness | None = None) -> Codec:
    return Codec.load(
        folder,
        config.chat_template,
        config.lookback_blocks,
        config.template_date,
        random_weights=config.load_format == "dummy",
        tokenizer_path=config.tokenizer_path,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        sight=sight,
    )


class PreparedJob(NamedTuple):
    job: Job  # with its images measured. Only the request has their files
    prompt: Prompt
    request: Request  # each choice gets a copy, with its own id and seed


class Preparer:
    def __init__(
        self, codec: Codec, model: ModelConfig, context_length: int, min_cacheable_tokens: int, *, has_tokenizer: bool
    ) -> None:
        self._codec = codec
        self._vocab_size = model.vocab_size
        self._context_length = context_length
        self._min_cacheable_tokens = min_cacheable_tokens
        self._has_tokenizer = has_tokenizer
        self._config_eos_ids = model.eos_token_ids
        eos_token_ids = model.eos_token_ids | codec.tokenizer.eos_token_ids
        self._eos_token_ids = frozenset(token for token in eos_token_ids if token < model.vocab_size)

    def encode(self, job: Job, max_tokens: int | None = None) -> Prompt:
        if isinstance(job.prompt, list):
            if max_tokens is not None and len(job.prompt) > max_tokens:
                raise PromptTooLongError(len(job.prompt), max_tokens)
            check_token_ids("the prompt", job.prompt, self._vocab_size)
            return self._codec.raw_prompt(pack(job.prompt), job.images, max_tokens)
        if job.images:
            assert isinstance(job.prompt, str)
            return self._codec.encode_raw(job.prompt, job.images, job.tenant, max_tokens)
        return self._codec.encode(job.prompt, job.tenant, max_tokens)

    def prepare(self, sent: Job) -> PreparedJob:
        check_job(sent, self._vocab_size)
        max_tokens = self._context_length - 1  # one position is for the first output token
        job = self._measured(sent, max_tokens)
        prompt = self.encode(job, max_tokens)
        tokens = unpack(prompt.inputs)
        if not len(tokens):
            raise InvalidRequestError("the prompt is empty; send at least one token")
        if len(tokens) > max_tokens:
            raise PromptTooLongError(len(tokens), max_tokens)
        if job.truncate_at and 0 < job.truncate_at < len(tokens):
            raise InvalidRequestError(
                f"truncate_prompt_tokens: this server cuts no prompt; shorten this one, of {len(tokens):,} tokens"
            )
        check_token_ids("the tokenized prompt", [int(tokens.max())], self._vocab_size)
        request = Request(
            id=-1,
            prompt=prompt.tokens,
            params=self._fit_params(job, len(tokens)),
            tenant=job.tenant,
            namespace=job.namespace,
            conversation_key=job.conversation_key,
            images=_with_files(prompt.images, sent, job),
            breakpoints=prompt.effective_breakpoints(self._min_cacheable_tokens),
            checkpoints=prompt.checkpoints or (),
            prediction=job.prediction or b"",
            output_recurs=prompt.output_recurs,
            store=job.store,
        )
        return PreparedJob(job, prompt, request)

    def _measured(self, job: Job, max_tokens: int) -> Job:
        if job.conversation:
            return replace(job, prompt=self._codec.measured_chat(job.conversation, max_tokens))
        return replace(job, images=self._codec.measured(job.images, max_tokens))

    def _fit_params(self, job: Job, num_prompt_tokens: int) -> SamplingParams:
        params = job.params
        longest_reply = min(params.max_new_tokens, self._context_length - num_prompt_tokens)
        grammar = self._codec.grammar(_without_slack_budget(job.conversation, longest_reply), job.constraint)
        endings = self._eos_token_ids | {id for id in self._codec.ending_ids(job.conversation) if id < self._vocab_size}
        special_stops = params.stop_token_ids & self._codec.tokenizer.special_ids
        grammar = with_endings(grammar, (endings | special_stops) - self._config_eos_ids)
        masks = with_bans(grammar, job.bad_words, job.allowed_token_ids)
        if masks and not self._has_tokenizer:
            wanted = "structured output and forced tools" if grammar else "bad_words and allowed_token_ids"
            raise InvalidRequestError(f"{wanted} need a tokenizer.json in the model's folder")
        stop_token_ids = params.stop_token_ids
        if (grammar and _may_complete(job)) or not job.ignore_eos:  # a grammar that is complete allows nothing but EOS
            stop_token_ids |= endings
        score_from = params.score_from
        if score_from is not None:
            score_from = min(max(score_from, 1), num_prompt_tokens)
        return replace(
            params,
            max_new_tokens=min(params.max_new_tokens, self._context_length),
            min_new_tokens=min(params.min_new_tokens, self._context_length),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            score_from=score_from,
            stop_token_ids=stop_token_ids,
            grammar=masks,
        )


def _with_files(images: tuple[PromptImage, ...], sent: Job, measured: Job) -> tuple[PromptImage, ...]:
    if not images:
        return ()
    pairs = zip(_images_of(sent), _images_of(measured), strict=True)
    files = {image.tokens.digest: original.data for original, image in pairs if image.tokens}
    return tuple(replace(image, data=files[image.digest]) for image in images)


def _images_of(job: Job) -> Sequence[Image]:
    return images_in(job.conversation) if job.conversation else job.images


def _may_complete(job: Job) -> bool:
    """Whether its grammar has more than free text in it, which could go on for ever."""
    chat = job.conversation
    return bool(job.constraint or (chat and chat.tools and chat.tool_choice != "none"))


def _without_slack_budget(conversation: Conversation | None, longest_reply: int) -> Conversation | None:
    """A thinking budget that the reply cannot reach is not worth a grammar."""
    if conversation is None or (conversation.thinking_budget or 0) < longest_reply:
        return conversation
    return replace(conversation, thinking_budget=None)
