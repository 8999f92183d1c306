"""Request bodies: the limits on them, and their decoding into typed records.

Size, depth and the number of values are checked in linear time before any Python object is built, so no later step
can run out of stack or memory. Every failure is an `InvalidRequestError` that starts with the path of the field.
"""

import codecs
import re
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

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
MAX_LOGPROBS = 2**20
# A body for count_tokens may have this many bytes, or that many for each token of the context if that is more.
MIN_COUNTED_BYTES = 2**20
COUNTED_BYTES_PER_TOKEN = 16

ShortName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_SCAN_BYTES = 2**20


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


def refuse_fields(body: object, *names: str) -> None:
    """Refuse the fields that this server cannot honour, and that would change the answer if they were ignored."""
    for name in names:
        if getattr(body, name):
            raise InvalidRequestError(f"{name}: not supported by this server; leave it out")


def _check_shape(body: bytes, path: str) -> None:
    """Check the depth and the number of values from the brackets and commas alone, without parsing."""
    if len(body) < MAX_JSON_VALUES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    # Once the escapes are gone, every quote opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = unescaped.translate(None, _NOT_STRUCTURE)
    in_string = False
    depth = 0
    num_values = 0
    for start in range(0, len(skeleton), _SCAN_BYTES):
        signs = np.frombuffer(skeleton[start : start + _SCAN_BYTES], np.uint8)
        is_quote = signs == ord('"')
        is_quoted = np.logical_xor.accumulate(is_quote) ^ in_string
        in_string = bool(is_quoted[-1])
        signs = signs[~(is_quoted | is_quote)]

        opens = (signs == ord("[")) | (signs == ord("{"))
        closes = (signs == ord("]")) | (signs == ord("}"))
        depths = np.cumsum(opens.astype(np.int32) - closes, dtype=np.int32) + depth
        if depths.max(initial=0) > MAX_JSON_DEPTH:
            raise InvalidRequestError(f"{path}: JSON may be nested at most {MAX_JSON_DEPTH} levels deep")
        if depths.size:
            depth = int(depths[-1])
        num_values += signs.size - int(closes.sum())  # a value follows each comma and each opening bracket
    check_count(path, num_values, MAX_JSON_VALUES, "JSON values")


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
        problem = f"{problem.removeprefix('Invalid value ')} is not supported here; this server reads and writes text"
    return f"{path or 'the body'}: {problem[:1].lower()}{problem[1:]}"
