"""Turns an image file into the upright RGB picture that a person sees in it, and a picture into a file.

Colour profiles are not applied. `transformers` applies none either, so this is how the models are used elsewhere.
A change to the pixels that some file gives needs a new `DECODING_VERSION`, as KV outlives a restart.
"""

import io
from typing import TYPE_CHECKING

import numpy as np

from runtime.images import png
from runtime.images.header import UPRIGHT, Header, explained_damage, open_file, orientation_of, read_header

if TYPE_CHECKING:
    from PIL.Image import Image

DECODING_VERSION = 1

_WHITE = (255, 255, 255)
_TURNS = {  # what undoes each orientation of EXIF
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode(data: bytes, name: str) -> "Image":
    """The first frame, of the size that `read_header` tells. Raises `InvalidRequestError`, with `name` first."""
    header = read_header(data, name)
    with explained_damage(name, header.format):
        return _upright_rgb(_load(data, header), header.orientation)


def to_file(image: "Image") -> bytes:
    """A file that decodes to the same pixels as the one that the picture was opened from."""
    image.load()  # this also finds the metadata behind a PNG's pixels
    file = io.BytesIO()
    _upright_rgb(image, orientation_of(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _load(data: bytes, header: Header) -> "Image":
    if header.format == "PNG":
        data = png.only_pixels(data)
        open_file(data, "PNG").verify()  # decoding skips the checksums
    image = open_file(data, header.format)
    if image.size != header.stored_size:
        raise ValueError("the file states two sizes")
    image.load()
    return image


def _upright_rgb(image: "Image", orientation: int) -> "Image":
    """A new picture, without metadata."""
    from PIL import Image

    picture = _over_white(_to_8_bits(image))
    if orientation != UPRIGHT:
        picture = picture.transpose(Image.Transpose[_TURNS[orientation]])
    picture.info = {}
    return picture


def _to_8_bits(image: "Image") -> "Image":
    """Pillow would clip 16-bit grey, which leaves nearly all of it white."""
    from PIL import Image

    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    if image.mode == "I" and levels.max() < 256:  # this mode states no range, and holds grey of both depths
        return image
    grey = Image.fromarray((levels >> 8).clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _over_white(image: "Image") -> "Image":
    """Dropping the alpha would show what is stored under it, which is often black text on black."""
    from PIL import Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    if image.mode == "La":  # Pillow converts it to nothing else
        image = image.convert("LA")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, _WHITE)
    page.paste(layer, mask=layer)
    return page
