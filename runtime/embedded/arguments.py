"""Turns the keywords of `generate` and `messages` into the arguments of one call, or of a batch of calls."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

from runtime.embedded.calls import Arguments
from runtime.embedded.pictures import PictureFinder, refuse_pixel_array
from runtime.errors import InvalidRequestError
from runtime.protocols.call import Json
from runtime.protocols.caller import parse_betas

_OF_EACH_PROMPT = (
    "sampling_params",
    "image_data",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "rid",
    "cache_salt",
)
_SINGLE_VALUES = str | bytes | bytearray | memoryview | Mapping
_END = object()


class Batch(NamedTuple):
    items: Iterator[Arguments]  # it raises in place of an item that is wrong
    size: int | None  # None for an iterator
    streams: bool = False


def for_generate(body: Json, tenant: str) -> Arguments | Batch:
    refuse_pixel_array(body["image_data"], "image_data")
    if (body["text"] is None) == (body["input_ids"] is None):
        return _of_one_prompt(body, tenant)  # the route refuses it
    field = "input_ids" if body["text"] is None else "text"
    given = body[field]
    if not _is_sequence(given) or (field == "text" and getattr(given, "ndim", 1) > 1):  # a table yields its headings
        return _of_one_prompt(body, tenant)
    size = _size(given)
    first, given = _peek(given)
    is_one = field == "input_ids" and (size == 0 if first is _END else not _is_sequence(first))
    if is_one:
        return _of_one_prompt(body | {field: list(given) if size is None else given}, tenant)
    for name in _OF_EACH_PROMPT:
        if size is not None and _is_sequence(body[name]) and _size(body[name]) not in (None, size):
            raise InvalidRequestError(f"{name}: expected one value, or a list of {size}, but got {len(body[name])}")
    return Batch(_prompts(body, tenant, field, given, size), size, streams=bool(body["stream"]))


def for_messages(params: Json) -> Arguments | Batch:
    given: Any = params.get("messages")
    if not _is_sequence(given):
        return from_sdk(params)
    size = _size(given)
    first, given = _peek(given)
    is_one = size == 0 if first is _END else not _is_chat(first)
    if is_one:
        return from_sdk(params | {"messages": list(given)})
    return Batch((_chat(params, chat) for chat in given), size)


def from_sdk(params: Json) -> Arguments:
    """Take out the tenant and the keywords that the SDK sends as headers, and fold in its `extra_body`."""
    body = dict(params)
    tenant = body.pop("tenant")
    headers: Mapping[str, str] = body.pop("extra_headers", None) or {}
    betas: Iterable[str] = body.pop("betas", None) or ()
    values = [betas] if isinstance(betas, str) else list(betas)
    values += [value for name, value in headers.items() if name.lower() == "anthropic-beta"]
    body |= body.pop("extra_body", None) or {}
    finder = PictureFinder()
    if "messages" in body:
        body["messages"] = finder.in_content(body["messages"], "messages")
    return Arguments(body, tenant, parse_betas(values), finder.has_found)


def _of_one_prompt(body: Json, tenant: str) -> Arguments:
    finder = PictureFinder()
    image_data = finder.in_source(body["image_data"], "image_data")
    return Arguments(body | {"image_data": image_data}, tenant, has_pictures=finder.has_found)


def _prompts(body: Json, tenant: str, field: str, prompts: Iterable[Any], size: int | None) -> Iterator[Arguments]:
    columns = {name: iter(body[name]) for name in _OF_EACH_PROMPT if _is_sequence(body[name])}
    for index, prompt in enumerate(prompts):
        if field == "text" and not isinstance(prompt, str):
            advice = "token ids go in input_ids, and chats to `messages`"
            raise InvalidRequestError(f"expected a text, not {type(prompt).__name__}; {advice}")
        if field == "input_ids" and (not _is_sequence(prompt) or _is_sequence(_peek(prompt)[0])):
            raise InvalidRequestError("expected a flat list of token ids")
        own = {field: prompt}
        for name, column in columns.items():
            own[name] = next(column, _END)
            if own[name] is _END:
                raise InvalidRequestError(f"{name}: has only {index} values; give one, or one for each prompt")
        if isinstance(body["rid"], str) and size != 1:
            own["rid"] = f"{body['rid']}_{index}"
        yield _of_one_prompt(body | own, tenant)


def _chat(params: Json, chat: Any) -> Arguments:
    if not _is_chat(chat):
        raise InvalidRequestError("expected a list of messages, or a dict of keywords that has `messages`")
    arguments = from_sdk(params | (dict(chat) if isinstance(chat, Mapping) else {"messages": chat}))
    if isinstance(arguments.body, dict) and arguments.body.get("stream"):
        raise InvalidRequestError("stream: events do not say whose they are; use one `async_messages` for each chat")
    return arguments


def _is_chat(value: Any) -> bool:
    return _is_sequence(value) or (isinstance(value, Mapping) and "messages" in value)


def _is_sequence(value: Any) -> bool:
    """Texts, dicts, the SDKs' models and the elements of a tensor all pass for iterables, but each is one value."""
    is_one = isinstance(value, _SINGLE_VALUES) or hasattr(value, "model_dump") or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_one


def _size(values: Iterable[Any]) -> int | None:
    return len(values) if isinstance(values, Sized) else None


def _peek(values: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """The first value or `_END`, and all the values."""
    rest = iter(values)
    head = list(islice(rest, 1))
    return (head[0] if head else _END), (values if isinstance(values, Sized) else chain(head, rest))
