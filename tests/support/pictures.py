"""Pictures drawn by code, and the files and URLs that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def noise(width=64, height=48, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def shape(kind="circle", colour="red", width=256, height=256):
    """A circle, a square or a triangle in the middle of a white page."""
    picture = Image.new("RGB", (width, height), "white")
    sides = {"circle": 90, "square": 4, "triangle": 3}[kind]
    ImageDraw.Draw(picture).regular_polygon((width / 2, height / 2, min(width, height) * 0.4), sides, fill=colour)
    return picture


def writing(text, width=512, height=256):
    """Large black letters on a white page."""
    picture = Image.new("RGB", (width, height), "white")
    size = min(height / 2, 1.4 * width / len(text))
    ImageDraw.Draw(picture).text((width / 2, height / 2), text, fill="black", anchor="mm", font_size=size)
    return picture


def saved(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def png(width=64, height=48, seed=0):
    """The file of some noise. Each seed gives another."""
    return saved(noise(width, height, seed))


def cut_off(data):
    """A file with a whole header, and only some of its pixels."""
    return data[: len(data) * 2 // 3]


def to_base64(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{to_base64(data)}"


def png_chunk(kind, content=b""):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png_header(width, height):
    """A file that states this size, and has no pixels."""
    size = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + size + png_chunk(b"IDAT") + png_chunk(b"IEND")
