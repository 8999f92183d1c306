"""Reads an image file's format, size and orientation, and decodes no pixel.

The front sizes an image by this, and the encoder turns it by this, so the two cannot disagree.
Pillow is imported only when it is needed, because it comes with the `vision` extra.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from runtime.errors import InvalidRequestError
from runtime.images import png
from runtime.images.limits import MAX_BYTES, MAX_BYTES_PER_PIXEL, MAX_EDGE, MAX_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image

UPRIGHT = 1  # as EXIF numbers the orientations. From 5 to 8, the stored rows are the picture's columns

_ORIENTATION_TAG = 0x0112
_MAX_EXIF_SEGMENTS = 100  # a JPEG has one or a few. Pillow takes quadratic time to join them
_SIGNATURES = {
    "PNG": re.compile(re.escape(png.SIGNATURE)),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "GIF": re.compile(rb"GIF8[79]a"),
}


class Header(NamedTuple):
    format: str
    stored_size: tuple[int, int]  # width and height
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright picture."""
        width, height = self.stored_size
        return (height, width) if self.orientation >= 5 else (width, height)


def read_header(data: bytes, name: str) -> Header:
    """Raises `InvalidRequestError` for a file that is no image, or is over a limit."""
    file_format = _format_of(data, name)
    is_png = file_format == "PNG"
    with explained_damage(name, file_format):
        if file_format == "JPEG" and data.count(b"Exif\0\0") > _MAX_EXIF_SEGMENTS:
            raise ValueError("the file has too many EXIF segments")
        image = open_file(png.only_size(data) if is_png else data, file_format)
    _check_limits(len(data), *image.size, name)
    return Header(file_format, image.size, _png_orientation(data) if is_png else orientation_of(image))


def open_file(data: bytes, file_format: str) -> "Image":
    """No reader of another format gets to see the file."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=[file_format])


def orientation_of(image: "Image") -> int:
    """By the EXIF or XMP that Pillow has read so far. As in a browser, damaged metadata leaves the picture as it is."""
    from PIL import Image

    with suppress(Exception):  # Pillow's parser raises errors of many types
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG)  # a PNG's own method would decode it
        if isinstance(orientation, int) and 1 <= orientation <= 8:
            return orientation
    return UPRIGHT


@contextmanager
def explained_damage(name: str, file_format: str) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(name) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many types
        raise InvalidRequestError(
            f"{name} is a {file_format} file that is damaged or cut off; send the whole file, or save it again"
        ) from error


def _format_of(data: bytes, name: str) -> str:
    for file_format, signature in _SIGNATURES.items():
        if signature.match(data):
            return file_format
    if not data:
        raise InvalidRequestError(f"{name} is empty; send a PNG, JPEG, WebP or GIF file")
    raise InvalidRequestError(f"{name} is not PNG, JPEG, WebP or GIF; convert it to one of these")


def _check_limits(num_bytes: int, width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise _too_many_pixels(name)
    if max(width, height) > MAX_EDGE:
        raise InvalidRequestError(f"{name} has a side of more than {MAX_EDGE:,} pixels; scale it down, or cut it up")
    if num_bytes > max(MAX_BYTES, MAX_BYTES_PER_PIXEL * width * height):
        raise InvalidRequestError(
            f"{name} has more than {MAX_BYTES // 2**20} MiB; save it again, as one frame and without metadata"
        )


def _png_orientation(data: bytes) -> int:
    with suppress(Exception):  # only the metadata can be at fault, as the size has been read
        return orientation_of(open_file(png.only_orientation(data), "PNG"))
    return UPRIGHT


def _too_many_pixels(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down")
