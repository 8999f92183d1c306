"""Files as people save them give the picture that they show, and all others a clear error."""

import io
import random
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from runtime.errors import InvalidRequestError
from runtime.images.header import read_header
from runtime.images.limits import MAX_BYTES
from runtime.images.pixels import decode, to_file
from tests.support.pictures import cut_off, noise, png, png_chunk, png_header, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # about damaged metadata

# Four fields of 16 by 32 pixels, so that JPEG keeps them, and every turn or flip gives another picture.
LEVELS = np.kron([[0, 85], [170, 255]], np.ones((16, 32))).astype(np.uint8)
GREY = Image.fromarray(LEVELS)
COLOUR = Image.fromarray(np.dstack([LEVELS, LEVELS[::-1], LEVELS[:, ::-1]]))
LEFT = np.broadcast_to(np.arange(64) < 32, (32, 64))
ON_ITS_SIDE = COLOUR.transpose(Image.Transpose.ROTATE_90)  # which orientation 6 undoes
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def with_alpha(picture, alpha):
    picture = picture.copy()
    picture.putalpha(Image.fromarray(np.broadcast_to(alpha, (32, 64)).astype(np.uint8)))
    return picture


def over_white(picture, opacity):
    opacity = np.asarray(opacity, float)[..., None]
    return Image.fromarray((np.asarray(picture.convert("RGB")) * opacity + 255 * (1 - opacity)).round().astype("u1"))


def before_pixels(data, chunk):
    return data[:33] + chunk + data[33:]


def after_pixels(data, chunk):
    return data[:-12] + chunk + data[-12:]


def animation(file_format, **options):
    return saved(COLOUR, file_format, save_all=True, append_images=[noise(64, 32)], **options)


def variants():
    """By name: a file, and the picture in it."""
    palette = COLOUR.quantize(4)
    corner = palette.getpixel((0, 0))
    deep = Image.fromarray(LEVELS.astype(np.uint16) * 257)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    raw_exif = b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + exif(6).hex().encode())
    xmp_chunk = png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)
    return {
        "png": (saved(COLOUR), COLOUR),
        "png with bytes after its end": (saved(COLOUR) + b"\r\n" * 9, COLOUR),
        "png with a profile": (saved(COLOUR, icc_profile=profile), COLOUR),
        "png in grey": (saved(GREY), GREY),
        "png in 16-bit grey": (saved(deep), GREY),
        "png in 16-bit grey with a clear level": (saved(deep, transparency=85 * 257), over_white(GREY, LEVELS != 85)),
        "png in 1 bit": (saved(Image.fromarray(LEFT)), Image.fromarray(LEFT)),
        "png with a palette": (saved(palette), COLOUR),
        "png with a clear index": (saved(palette, transparency=corner), over_white(COLOUR, LEVELS != 0)),
        "png with alpha in its palette": (saved(palette, transparency=b"\x33" * 4), over_white(COLOUR, 0.2)),
        "png with a clear colour": (saved(COLOUR, transparency=(0, 170, 85)), over_white(COLOUR, LEVELS != 0)),
        "png with alpha": (saved(with_alpha(COLOUR, LEFT * 102)), over_white(COLOUR, LEFT * 0.4)),
        "png in grey with alpha": (saved(with_alpha(GREY, LEFT * 255)), over_white(GREY, LEFT)),
        "png that moves": (animation("PNG"), COLOUR),
        "png with exif last": (after_pixels(saved(ON_ITS_SIDE), png_chunk(b"eXIf", exif(6)[6:])), COLOUR),
        "png with exif as text": (after_pixels(saved(ON_ITS_SIDE), png_chunk(b"zTXt", raw_exif)), COLOUR),
        "png with xmp first": (before_pixels(saved(ON_ITS_SIDE), xmp_chunk), COLOUR),
        "png with xmp last": (after_pixels(saved(ON_ITS_SIDE), xmp_chunk), COLOUR),
        "png with damaged exif": (saved(COLOUR, exif=b"Exif\0\0nonsense"), COLOUR),
        "jpeg": (saved(COLOUR, "JPEG", quality=100, subsampling=0), COLOUR),
        "jpeg that is progressive": (saved(COLOUR, "JPEG", quality=100, subsampling=0, progressive=True), COLOUR),
        "jpeg in grey": (saved(GREY, "JPEG", quality=100), GREY),
        "jpeg in cmyk": (saved(COLOUR.convert("CMYK"), "JPEG", quality=100), COLOUR),
        "jpeg of a phone, with two pictures": (animation("MPO", quality=100, subsampling=0), COLOUR),
        "jpeg with a video behind it": (saved(GREY, "JPEG", quality=100) + b"\0\0\0\x18ftypmp42", GREY),
        "jpeg with xmp": (saved(ON_ITS_SIDE, "JPEG", quality=100, subsampling=0, xmp=XMP), COLOUR),
        "jpeg with exif that is cut off": (saved(GREY, "JPEG", quality=100, exif=exif(6)[:20]), GREY),
        "jpeg with orientation 0": (saved(GREY, "JPEG", quality=100, exif=exif(0)), GREY),
        "jpeg with orientation 9": (saved(GREY, "JPEG", quality=100, exif=exif(9)), GREY),
        "webp": (saved(COLOUR, "WEBP", lossless=True), COLOUR),
        "webp with alpha": (saved(with_alpha(COLOUR, LEFT * 255), "WEBP", lossless=True), over_white(COLOUR, LEFT)),
        "webp that moves": (animation("WEBP", lossless=True), COLOUR),
        "gif": (saved(COLOUR, "GIF"), COLOUR),
        "gif with a clear index": (saved(palette, "GIF", transparency=corner), over_white(COLOUR, LEVELS != 0)),
        "gif that moves": (animation("GIF"), COLOUR),
    }


VARIANTS = variants()


def assert_same(picture, expected, tolerance=0):
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(picture, int) - np.asarray(expected.convert("RGB"))).max() <= tolerance


def read_header_alone(data, monkeypatch):
    """It raises no `Exception`, as those are caught."""
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("pixels were decoded"))
        return read_header(data, "image")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_gives_the_picture_that_it_shows(variant, monkeypatch):
    data, expected = VARIANTS[variant]
    picture = decode(data, "image")
    assert_same(picture, expected, tolerance=2 if variant.startswith("jpeg") else 0)
    assert not picture.info  # or a later step could turn it again
    assert read_header_alone(data, monkeypatch).size == expected.size
    assert_same(decode(to_file(Image.open(io.BytesIO(data))), "image"), picture)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "MPO", "WEBP"])
def test_every_orientation_is_undone_as_pillow_undoes_it(file_format, monkeypatch):
    frames = {"save_all": True, "append_images": [COLOUR]} if file_format == "MPO" else {}
    for orientation in range(1, 9):
        data = saved(COLOUR, file_format, exif=exif(orientation), **frames)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert_same(decode(data, "image"), expected)
        assert read_header_alone(data, monkeypatch).size == expected.size == ((32, 64) if orientation > 4 else (64, 32))
        assert to_file(Image.open(io.BytesIO(data))) == to_file(expected)  # so it is never turned twice


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2**21))),
        png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**21))),
        png_chunk(b"iCCP", b"profile\0\0nonsense")[:-4] + bytes(4),
        png_chunk(b"eXIf", exif(6)[6:])[:-4] + bytes(4),
    ],
    ids=["long text", "long xmp", "profile with a wrong checksum", "exif with a wrong checksum"],
)
def test_metadata_for_which_pillow_refuses_a_png_is_passed_over(chunk):
    assert_same(decode(before_pixels(saved(COLOUR), chunk), "image"), COLOUR)


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_picture_of_any_mode_can_be_sent_and_is_left_as_it_was(mode):
    if mode.startswith("I;16"):
        picture = Image.frombytes(mode, GREY.size, (LEVELS.astype(np.uint16) * 257).tobytes())
    else:
        picture = GREY.convert({"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "PA": "P"}.get(mode, "L"))
        picture = picture.convert(mode, dither=Image.Dither.NONE)
    picture.info["comment"] = "mine"
    before = picture.copy()
    expected = GREY.point(lambda level: 255 * (level > 127)) if mode == "1" else GREY
    assert_same(decode(to_file(picture), "image"), expected, tolerance=1 if mode == "LAB" else 0)
    assert picture == before


def test_16_bit_grey_that_pillow_opens_as_integers_is_not_clipped():
    picture = Image.open(io.BytesIO(saved(Image.fromarray(LEVELS.astype(np.uint16) * 257), "PPM")))
    assert picture.mode == "I"
    assert_same(decode(to_file(picture), "image"), GREY)


@pytest.mark.parametrize(
    "data",
    [
        *(saved(COLOUR, other) for other in ("BMP", "TIFF", "PDF")),
        b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        b'<svg xmlns="http://www.w3.org/2000/svg"/>',
        b"RIFF\0\0\0\0WAVE",
    ],
    ids=["bmp", "tiff", "pdf", "heic", "svg", "wav"],
)
def test_another_format_is_refused_with_the_fix(data):
    with pytest.raises(InvalidRequestError, match=r"^messages\.0 is not PNG, JPEG, WebP or GIF; convert it"):
        read_header(data, "messages.0")


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WebP", "GIF"])
def test_a_file_that_is_cut_off_is_named(file_format):
    data = saved(noise(), file_format)
    for part in (data[:14], cut_off(data)):
        with pytest.raises(InvalidRequestError, match=rf"^messages\.0 is a {file_format} file that is damaged"):
            decode(part, "messages.0")


def test_files_that_pillow_would_misread_or_read_slowly_are_refused():
    data = png()
    jpeg = saved(COLOUR, "JPEG")
    files = [
        data[:-13] + bytes([data[-13] ^ 1]) + data[-12:],  # the checksum of its pixels
        png_header(8, 8)[:33] + data[8:],  # a small size, and then the real one
        jpeg[:2] + b"\xff\xe1\0\x08Exif\0\0" * 1000 + jpeg[2:],
    ]
    for file in files:
        with pytest.raises(InvalidRequestError, match="damaged"):
            decode(file, "image")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_file_with_random_damage_is_refused_or_has_the_size_that_its_header_told():
    rng = random.Random(0)
    outcomes = set()
    for data, _ in VARIANTS.values():
        for _ in range(30):
            damaged = bytearray(data)
            start = rng.randrange(len(data))
            damaged[start : start + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(1)
            try:
                size = read_header(bytes(damaged), "image").size
                assert size[0] * size[1] > 10**6 or decode(bytes(damaged), "image").size == size
                outcomes.add("read")
            except InvalidRequestError as error:
                outcomes.add(str(error).split()[0])
    assert outcomes == {"read", "image"}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "num_bytes", "message"),
    [
        ((10000, 8000), 0, None),
        ((10000, 8001), 0, "more than 80,000,000 pixels; scale it down"),
        ((10000, 10000), 0, "more than 80,000,000 pixels"),  # where Pillow warns
        ((60000, 60000), 0, "more than 80,000,000 pixels"),  # and where it refuses
        ((1, 65535), 0, None),
        ((1, 65536), 0, "a side of more than 65,535 pixels"),
        ((640, 480), MAX_BYTES, None),
        ((640, 480), MAX_BYTES + 1, "more than 20 MiB; save it again"),
        ((4000, 3000), 4000 * 3000 * 3 + 10**5, None),  # a phone's photo, as `to_file` writes it at worst
    ],
)
def test_the_limits_need_only_the_header(size, num_bytes, message):
    data = png_header(*size).ljust(num_bytes, b"\0")
    if message is None:
        assert read_header(data, "image").size == size
        return
    for read in (read_header, decode):
        with pytest.raises(InvalidRequestError, match=f"^image has {message}"):
            read(data, "image")
