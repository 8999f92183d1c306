"""Reads the images of a request, for every protocol. It fetches no URL, and opens no file.

An error or a notice never repeats an image's data. A model that cannot see gets a line of text, whatever was sent.
"""

import base64
import binascii
import re
from collections.abc import Iterable
from typing import Any

from msgspec import json

from runtime.errors import InvalidRequestError
from runtime.images.sight import Blindness
from runtime.prompt.conversation import Image, Marker, Text
from runtime.protocols.attachments import stand_in
from runtime.protocols.caller import Origin

_FIX = "send the image itself, as base64 or as a URL like data:image/png;base64,..."
_URL_OR_PATH = re.compile(r"[a-z][a-z0-9+.-]{0,31}:|.{0,4096}\.\w{1,5}\Z", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SIZE_FIELDS = ("min_pixels", "max_pixels", "max_dynamic_patch", "min_dynamic_patch", "preprocess_kwargs")


def read_image(origin: Origin, source: object, path: str, notices: list[str], role: str = "user") -> Image | str:
    """The image, or the line that takes its place."""
    if isinstance(origin.sight, Blindness):
        return stand_in("image", notices, origin.sight.reason)
    if role != "user":
        raise InvalidRequestError(
            f"{path}: a message with the role {role} cannot hold an image; put it in a user's, or in a tool's result"
        )
    return decode_image(source, path, notices)


def decode_image(source: object, path: str, notices: list[str]) -> Image:
    """`source` is base64 or a data URL, or an object that has one of those as its `data` or its `url`."""
    fields = source if isinstance(source, dict) else {"data": source}
    _note_sizes(fields, notices)
    return Image(_file(fields, path), path)


def note_size_setting(origin: Origin, name: str, notices: list[str]) -> None:
    """For a field with which a caller would choose how an image is scaled."""
    if not isinstance(origin.sight, Blindness):
        notices.append(_size_notice(name))


def as_block(content: Image | str, marker: Marker | None) -> Image | Text:
    return Text(content, marker) if isinstance(content, str) else Image(content.data, content.name, marker)


def bytes_without_images(value: object, images: Iterable[Image]) -> int:
    """The size of a value as JSON, less the files of the images in it, whose size says nothing of their tokens."""
    return len(json.encode(value)) - sum((len(image.data) + 2) // 3 * 4 for image in images)


def _file(fields: dict[str, Any], path: str) -> bytes:
    text = fields.get("data") or fields.get("url")
    if not text and fields.get("file_id"):
        raise InvalidRequestError(f"{path}: this server stores no files, so it has no such file_id; {_FIX}")
    if not text or not isinstance(text, str):
        raise InvalidRequestError(f"{path}: no image was found here; {_FIX}")
    if text[:5].lower() == "data:":
        text = text.rpartition(",")[2]  # the file itself says what its type is
    elif _URL_OR_PATH.match(text):
        raise InvalidRequestError(f"{path}: this server fetches no URL and opens no file; {_FIX}")
    digits = text.encode().translate(_FROM_URL_SAFE, b"= \t\r\n")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise InvalidRequestError(f"{path}: the image's data is not base64, or is cut short; {_FIX}") from None


def _note_sizes(fields: dict[str, Any], notices: list[str]) -> None:
    names = [name for name in _SIZE_FIELDS if fields.get(name)]
    if fields.get("detail") in ("low", "original"):
        names.append("detail")
    notices += map(_size_notice, names)


def _size_notice(name: str) -> str:
    return f"{name}: all images are scaled by the model's own rule; resize yours first, or see --mm-processor-kwargs"
