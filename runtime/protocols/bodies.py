"""Request bodies: the limits on them, and their decoding into typed records.

Size, depth and the number of values are checked in linear time before any Python object is built, so no later step
can run out of stack or memory. Decoding is one call that holds the GIL, so values that are slow to build count as
several. Every failure is an `InvalidRequestError` that starts with the path of the field.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Conversation

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 2_000_000
MAX_MESSAGES = 10_000
MAX_BLOCKS = 50_000
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 * 2**10
MAX_BATCH = 4096
MAX_BATCH_BYTES = 64 * 2**20
MAX_ECHO_BYTES = 32 * 2**20
MAX_LOGPROBS = 2**20
# A body for count_tokens may have this many bytes, or that many for each token of the context if that is more.
MIN_COUNTED_BYTES = 2**20
COUNTED_BYTES_PER_TOKEN = 16

FEWER_IMAGE_BYTES = "if images fill it, scale them down, save them as JPEG or WebP, or leave out the older ones"

ShortName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
RequestId: TypeAlias = Annotated[str, Meta(pattern=r"\A[!-~]{1,128}\Z")]  # it is written to the log
Count: TypeAlias = Annotated[int, Meta(ge=0)]

T = TypeVar("T")

# How many values each of these counts as. A short whole number, such as a token id, is one.
_OBJECT_WEIGHT = 4  # also of an array or a string
_KEY_WEIGHT = 8
_NUMBER_WEIGHT = 40  # of one with a fraction or an exponent, or with more than _SHORT_DIGITS
_LONG_NUMBER_WEIGHT = 4000  # converting a number takes time that grows with the square of its length
_SHORT_DIGITS = 9
_LONG_CHARACTERS = 24  # no float needs more
_WEIGHTS = (
    f"a string, array or object counts as {_OBJECT_WEIGHT}, a key as {_KEY_WEIGHT}, "
    f"and a number other than a short integer as {_NUMBER_WEIGHT} or more"
)

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:0123456789.eE'))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_SCAN_BYTES = 2**18
_SMALL_BYTES = 2**15  # JSON of this size decodes quickly, whatever it holds


def decode(body: bytes, kind: type[T], field: str = "") -> T:
    """Decode JSON as `kind`. If the JSON came inside a string of the body, `field` is that string's path."""
    body = body.removeprefix(codecs.BOM_UTF8)
    _check_shape(body, field or "the body")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_explain(str(error), field)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "; look for half of a surrogate pair, such as \\ud83d" if _SURROGATE.search(body) else ""
        raise InvalidRequestError(f"{field or 'the body'} is not valid JSON in UTF-8 ({error}){hint}") from None


def convert(value: object, kind: type[T], field: str = "", *, from_text: bool = False) -> T:
    """Convert a part of a decoded body, whose path is `field`. With `from_text`, numbers are strings, as in a URL."""
    try:
        return msgspec.convert(value, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_explain(str(error), field)) from None


def decode_arguments(text: str) -> dict[str, Any] | str:
    """A call's arguments. Those of a call that was cut short are not JSON, and stay text."""
    try:
        return decode(text.encode() or b"{}", dict[str, Any])
    except InvalidRequestError:
        return text


def check_inner_json(texts: Sequence[str], path: str) -> None:
    """Strings that will each be decoded as JSON share one limit on their values."""
    if sum(map(len, texts)) < MAX_JSON_VALUES // 2:  # too short to take much memory
        return
    num_values = 0
    for text in texts:
        num_values += sum(map(_count_values, _signs(text.encode())))
        _check_values(path, num_values)


def schema_text(schema: Any, path: str) -> str:
    """A JSON schema as text, with its keys in the caller's order."""
    text = msgspec.json.encode(schema)
    check_count(path, len(text), MAX_SCHEMA_BYTES, "bytes of schema")
    return text.decode()


def check_conversation(conversation: Conversation) -> None:
    num_blocks = sum(len(message.blocks) for message in conversation.messages)
    check_count("messages", num_blocks, MAX_BLOCKS, "blocks")
    for index, tool in enumerate(conversation.tools):
        schema_text(tool.parameters, f"tools.{index}")


def check_count(path: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{path}: at most {limit:,} {unit} are allowed, but there are {count:,}")


def first_given(*values: T | None) -> T | None:
    """For a setting that a body may have under several names."""
    return next((value for value in values if value is not None), None)


def _check_shape(body: bytes, path: str) -> None:
    """Check the depth and the number of values, without parsing."""
    if len(body) < _SMALL_BYTES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    num_values = 0
    for signs in _signs(body):
        steps = _is_any(signs, b"[{").astype(np.int32) - _is_any(signs, b"]}")
        if depth + np.cumsum(steps).max(initial=0) > MAX_JSON_DEPTH:
            raise InvalidRequestError(f"{path}: JSON may be nested at most {MAX_JSON_DEPTH} levels deep")
        depth += int(steps.sum())
        num_values += _count_values(signs)
        _check_values(path, num_values)


def _check_values(path: str, num_values: int) -> None:
    if num_values > MAX_JSON_VALUES:
        raise InvalidRequestError(f"{path}: at most {MAX_JSON_VALUES:,} JSON values are allowed; {_WEIGHTS}")


def _signs(body: bytes) -> Iterator[NDArray[np.uint8]]:
    """Slice by slice, the punctuation and the numbers of some JSON. Of a string only its closing quote is left."""
    in_string = False
    open_escape = b""  # a backslash that ended the slice before
    for start in range(0, len(body), _SCAN_BYTES):
        # Once the escapes are gone, every quote opens or closes a string.
        text = (open_escape + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        signs = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
        if signs.size:
            is_quoted = np.logical_xor.accumulate(signs == ord('"')) ^ in_string
            in_string = bool(is_quoted[-1])
            yield signs[~is_quoted]


def _count_values(signs: NDArray[np.uint8]) -> int:
    num_values = np.count_nonzero(_is_any(signs, b",[{"))  # a value follows each of these
    num_keys = np.count_nonzero(signs == ord(":"))
    num_objects = np.count_nonzero(_is_any(signs, b'"[{')) - num_keys

    is_digit = (signs >= ord("0")) & (signs <= ord("9"))
    is_point_or_exponent = _is_any(signs, b".eE")
    edges = np.flatnonzero(np.diff(is_digit | is_point_or_exponent, prepend=False, append=False))
    starts = edges[0::2]
    lengths = edges[1::2] - starts
    is_fraction = np.logical_or.reduceat(is_point_or_exponent, starts) & (lengths > 1)  # `true` has a lone e
    num_numbers = np.count_nonzero(is_fraction | (lengths > _SHORT_DIGITS))
    num_long_numbers = np.count_nonzero(lengths > _LONG_CHARACTERS)
    return int(
        num_values
        + num_keys * _KEY_WEIGHT
        + num_objects * (_OBJECT_WEIGHT - 1)
        + num_numbers * (_NUMBER_WEIGHT - 1)
        + num_long_numbers * (_LONG_NUMBER_WEIGHT - _NUMBER_WEIGHT)
    )


def _is_any(signs: NDArray[np.uint8], characters: bytes) -> NDArray[np.bool_]:
    found = np.zeros(signs.shape, bool)
    for character in characters:
        found |= signs == character
    return found


def _explain(message: str, field: str) -> str:
    """Turn "Expected `int`, got `str` - at `$.a[0].b`" into "a.0.b: expected `int`, got `str`"."""
    problem, has_place, place = message.rpartition(" - at `")
    if not has_place:
        problem = message
        place = ""
    json_path = place.rpartition("$")[2].rstrip("`")
    dotted_path = re.sub(r"\[(\d+)\]", r".\1", json_path)
    path = (field + dotted_path).lstrip(".")
    problem = problem[:200]
    if path.endswith(".type") and problem.startswith("Invalid value "):
        problem = f"{problem.removeprefix('Invalid value ')} is not supported here by this server; leave it out"
    return f"{path or 'the body'}: {problem[:1].lower()}{problem[1:]}"
