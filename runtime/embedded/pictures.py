"""Finds the images that a caller of `Engine` gives as objects, and the shapes in which other libraries take them.

Finding them is quick. Writing them as files is not, so that is left until the body is encoded.
"""

import base64
import threading
from collections.abc import Mapping
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.images.pixels import to_file
from runtime.protocols.call import Json

_IMAGE_TYPES = ("image", "image_pil", "image_url")
_SOURCE_FIELDS = ("source", "image", "image_pil", "image_url", "base64", "url", "path")

_writing = threading.Lock()  # calls may share a PIL image, which two threads cannot load at once


class Picture:
    """Stands in a body where the route expects base64."""

    def __init__(self, value: Any, path: str) -> None:
        self._value = value
        self._path = path

    def to_base64(self) -> str:
        return base64.b64encode(self._file()).decode()

    def _file(self) -> bytes | bytearray | memoryview:
        if isinstance(self._value, bytes | bytearray | memoryview):
            return self._value
        if not hasattr(self._value, "getbands"):  # PIL may not be installed
            raise _not_an_image(self._value, self._path)
        try:
            with _writing:
                return to_file(self._value)
        except (OSError, ValueError, SyntaxError) as error:  # PIL reads a file only now, and it may be closed
            raise InvalidRequestError(f"{self._path}: PIL cannot read this image ({error}); open it anew") from None


def refuse_pixel_array(value: Any, path: str) -> None:
    """Call this before a value is taken apart for a batch, where the rows of one picture would pass for images."""
    if getattr(value, "ndim", 0) > 1:
        raise _not_an_image(value, path)


def _not_an_image(value: Any, path: str) -> InvalidRequestError:
    found = f"{type(value).__name__}; PIL.Image.open takes a path"
    if getattr(value, "ndim", 0):
        fix = "give a list, and make each array of pixels an image with PIL.Image.fromarray"
        found = f"an array of the shape {tuple(value.shape)}; {fix}"
    return InvalidRequestError(f"{path}: expected a PIL image, the bytes of a file, base64 or a data URL, not {found}")


class PictureFinder:
    """Copies parts of one body, with a `Picture` in place of each image that is not text."""

    def __init__(self) -> None:
        self.has_found = False

    def in_source(self, value: Any, path: str) -> Any:
        """An image, an object with one in it, or a list of those."""
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, list | tuple):
            return [self.in_source(each, f"{path}.{number}") for number, each in enumerate(value)]
        if isinstance(value, Mapping):
            return {**value, **{name: self.in_source(value[name], path) for name in ("data", "url") if name in value}}
        if hasattr(value, "model_dump"):
            return value
        self.has_found = True
        return Picture(value, path)

    def in_content(self, content: Any, path: str) -> Any:
        """Messages, or blocks. What is wrong in them is left for the route to refuse."""
        if not isinstance(content, list | tuple):
            return content
        return [self._in_block(each, f"{path}.{number}") for number, each in enumerate(content)]

    def _in_block(self, block: Any, path: str) -> Any:
        if not isinstance(block, Mapping):
            return block
        if block.get("type") in _IMAGE_TYPES:
            return self._image_block(block, path)
        if "content" in block:
            return {**block, "content": self.in_content(block["content"], f"{path}.content")}
        if block.get("type") == "document" and "source" in block:
            return {**block, "source": self._in_block(block["source"], f"{path}.source")}
        return block

    def _image_block(self, block: Mapping[str, Any], path: str) -> Json:
        source = next((block[name] for name in _SOURCE_FIELDS if block.get(name) is not None), None)
        others = {name: value for name, value in block.items() if name not in _SOURCE_FIELDS}
        return others | {"type": "image", "source": self.in_source(source, path)}
