"""`/tokenize`, `/detokenize` and `/apply-template`.

They take vLLM's bodies, and SGLang's and llama.cpp's too, since no field has two meanings. A chat is read and rendered
as on `/v1/chat/completions`. Each reply is built and encoded in a worker thread.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from radix.tokens import unpack
from runtime.errors import InvalidRequestError
from runtime.front.checks import check_token_ids
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import Conversation
from runtime.prompt.tokenizer import Tokenizer
from runtime.protocols.bodies import MAX_BATCH, check_count, decode, first_given
from runtime.protocols.call import Call, Json
from runtime.protocols.openai.chat_request import ChatBody, to_job
from runtime.protocols.replies import encoded
from runtime.protocols.unsupported import Refused


class _TokenizeBody(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=MAX_BATCH)] | None = None
    messages: list[Raw] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    content: str | None = None  # this and the rest are llama.cpp's
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None

    @property
    def adds_special_tokens(self) -> bool:
        """By default a `prompt` gets them, and a chat has those that its template writes."""
        return bool(first_given(self.add_special_tokens, self.add_special, self.prompt is not None))


class _DetokenizeBody(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None


async def tokenize(call: Call) -> Json:
    return await _in_worker(call, _tokenize)


async def detokenize(call: Call) -> Json:
    return await _in_worker(call, _detokenize)


async def apply_template(call: Call) -> Json:
    return await _in_worker(call, _apply_template)


async def _in_worker(call: Call, work: Callable[[Call], Json]) -> Json:
    if call.service.codec.tokenizer.is_empty:
        raise InvalidRequestError("this route needs a tokenizer.json in the model's folder, or --tokenizer-path")
    return await call.service.in_worker(call.caller.tenant, work, call)


def _tokenize(call: Call) -> Json:
    body = decode(call.body, _TokenizeBody)
    if [body.prompt, body.messages, body.content].count(None) != 2:
        raise InvalidRequestError("give exactly one of prompt, messages and content")
    tokenizer = call.service.codec.tokenizer
    if body.messages is not None:
        prompt = call.service.codec.encode(_conversation(call, decode(call.body, ChatBody)), call.caller.tenant)
        rows = [unpack(prompt.inputs).tolist()]
    else:
        call.check_size_for_counting()
        texts = body.prompt if isinstance(body.prompt, list) else [body.prompt or body.content or ""]
        rows = [_text_tokens(call, text, parses_controls=body.parse_special is not False) for text in texts]
    if body.adds_special_tokens:
        rows = [tokenizer.opening + row + tokenizer.closing for row in rows]

    def shaped(values: list[Any]) -> Raw:
        return encoded(values if isinstance(body.prompt, list) else values[0])

    def each_token(describe: Callable[[int], Any]) -> Raw:
        once = cache(lambda token: encoded(describe(token)))
        return shaped([list(map(once, row)) for row in rows])

    return {
        "tokens": each_token(lambda token: _with_piece(tokenizer, token)) if body.with_pieces else shaped(rows),
        "count": shaped([len(row) for row in rows]),
        "max_model_len": call.context_length,
        "token_strs": each_token(tokenizer.spelling) if body.return_token_strs else None,
    }


def _text_tokens(call: Call, text: str, *, parses_controls: bool) -> list[int]:
    """Without those that go around a raw prompt."""
    if not text:
        return []
    codec = call.service.codec
    tokenizer = codec.tokenizer
    tokens: list[int] = unpack(codec.encode(text, call.caller.tenant).tokens).tolist()  # it also bounds the cost
    if not parses_controls:
        return tokenizer.encode_plain(text, is_first=True)
    return tokens[len(tokenizer.opening) : len(tokens) - len(tokenizer.closing)]


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    piece = tokenizer.piece(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:  # it is a part of a character
        return {"id": token, "piece": list(piece)}


def _detokenize(call: Call) -> Json:
    call.check_size_for_counting()
    body = decode(call.body, _DetokenizeBody)
    ids = [each for each in body.tokens if isinstance(each, int)]
    batch = [each for each in body.tokens if isinstance(each, list)]
    if ids and batch:
        raise InvalidRequestError("tokens: expected a list of ids, or a list of such lists, but not both in one")
    check_count("tokens", len(batch), MAX_BATCH, "lists")
    rows = batch or [ids]
    tokenizer = call.service.codec.tokenizer
    for row in rows:
        check_token_ids("tokens", row, call.service.model.vocab_size)
    # A short id may stand for a long text. No prompt may be longer than this.
    num_bytes = sum(len(tokenizer.piece(token)) for row in rows for token in row)
    check_count("tokens", num_bytes, Budget(call.context_length).max_characters, "bytes of text")

    def text(*, skips_special: bool) -> Raw:
        skipped = tokenizer.special_ids if skips_special else frozenset()
        texts = [tokenizer.decode(token for token in row if token not in skipped) for row in rows]
        return encoded(texts if batch else texts[0])

    # Each peer has its own name for the result. Only SGLang, whose name is `text`, skips special tokens by default.
    result = text(skips_special=bool(body.skip_special_tokens))
    is_open = body.skip_special_tokens is None
    return {"prompt": result, "content": result, "text": text(skips_special=True) if is_open else result}


def _apply_template(call: Call) -> Json:
    body = decode(call.body, ChatBody)
    if call.service.codec.tokenizer.adds_tokens:
        Refused().check("add_special_tokens", body.add_special_tokens)
    return {"prompt": encoded(call.service.codec.text(_conversation(call, body)))}


def _conversation(call: Call, body: ChatBody) -> Conversation:
    """Since nothing is run, the prompt need not open a reply."""
    job = to_job(call, replace(body, add_generation_prompt=None), call.context_length)
    call.check_size_for_counting(job)
    conversation = call.service.defaults.for_job(job).conversation
    assert conversation
    opens_reply = body.add_generation_prompt is not False or conversation.prefill
    return replace(conversation, opens_reply=opens_reply)
