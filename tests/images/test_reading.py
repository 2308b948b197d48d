"""Images as people save them, and files that are no images."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from seeing import data_url, picture, saved

from forerun.errors import ParameterError
from forerun.images import read_image

PICTURE = picture()
PIXELS, GREY = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))


def looks_like(data, pixels, tolerance=0):
    found = np.asarray(read_image(data_url(data))).astype(int)
    pixels = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    return found.shape == pixels.shape and abs(found - pixels).max() <= tolerance


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_turns_it_upright(format, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    stored = Image.fromarray(np.rot90(PIXELS, turns))
    data = saved(stored, format, exif=exif, **options.get(format, {}))
    assert looks_like(data, PIXELS, 5 * (format == "JPEG"))


def test_transparency_lies_on_white():
    ink = np.dstack([np.zeros_like(PIXELS), 255 - GREY])
    for mode in ("RGBA", "LA"):
        assert looks_like(saved(Image.fromarray(ink).convert(mode)), GREY, 1)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_keeps_its_colours_and_its_clear_entry(format):
    indexed = PICTURE.quantize(16)
    wanted = np.array(indexed.convert("RGB"))
    assert looks_like(saved(indexed, format), wanted)
    wanted[np.asarray(indexed) == 3] = 255
    assert looks_like(saved(indexed, format, transparency=3), wanted)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    assert looks_like(saved(Image.fromarray(GREY.astype(np.uint16) * 257), format), GREY)


def test_cmyk_is_not_inverted():
    assert looks_like(saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PIXELS, 5)
    assert looks_like(saved(PICTURE.convert("CMYK"), "TIFF", icc_profile=b"damaged"), PIXELS)


def claiming(width, height):
    data = saved(PICTURE)
    header = data[12:16] + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (claiming(9000, 9000), "9000 x 9000 pixels"),
        (claiming(100_000, 100_000), "over 80,000,000 pixels"),
        (saved(PICTURE)[:-40], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of PNG"),
        (b"", "none of PNG"),
        ("data:image/png;base64,é", "not base64"),
        ("http://127.0.0.1:1/a.png", "opens no URL or path"),
        (f"file://{__file__}", "opens no URL or path"),
        (__file__, "opens no URL or path"),
        (7, "must be a data URL"),
    ],
    ids=lambda each: each if isinstance(each, str) and "/" not in each else "",
)
def test_what_is_no_image_is_refused_before_it_is_decoded(monkeypatch, given, cause):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ParameterError, match=cause):
        read_image(given)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP"]), st.integers(0, 400), st.binary())
def test_any_damage_gives_an_image_or_a_refusal(format, place, noise):
    data = saved(PICTURE, format)
    try:
        assert read_image(data[:place] + noise + data[place + len(noise) :]).mode == "RGB"
    except ParameterError as error:
        assert str(error).startswith("it ")


def test_damaged_exif_data_is_passed_over():
    assert looks_like(saved(PICTURE, exif=b"Exif\0\0junk"), PIXELS)


@pytest.mark.parametrize("values", [GREY.astype(np.int32), GREY * np.float32(1 / 255), GREY * 1.0])
def test_grey_of_32_bits_is_scaled_by_its_range(values):
    assert looks_like(saved(Image.fromarray(values), "TIFF"), GREY)
