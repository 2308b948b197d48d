"""Reads an image as it looks on a screen, into 8-bit RGB. It opens no URL and no path."""

import base64
import io
import re
from contextlib import suppress
from typing import Any

import numpy as np

from forerun.errors import ParameterError, import_extra

Image = Any  # Pillow's, which is imported only when one comes
MOST_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
ORIENTATION = 0x112  # EXIF's tag, whose values ask for these
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def read_image(given: object) -> Image:
    """Reads a data URL, a file's bytes or an image of Pillow's. Of several frames it takes one."""
    pillow = import_extra("PIL.Image", "images")
    if isinstance(given, str):
        given = _data_in(given)
    if not isinstance(given, bytes | pillow.Image):
        raise ParameterError(f"it must be a data URL or an image of Pillow's, got {given!r:.80}")
    try:
        if not isinstance(given, bytes):
            return _as_seen(_within_limit(given))
        pillow.init()
        formats = [name for name in FORMATS if name in pillow.OPEN]
        _within_limit(pillow.open(io.BytesIO(given), formats=formats)).verify()
        return _as_seen(pillow.open(io.BytesIO(given), formats=formats))
    except ParameterError:
        raise
    except pillow.UnidentifiedImageError:
        raise ParameterError(f"it is damaged, or none of {', '.join(FORMATS)}") from None
    except pillow.DecompressionBombError:
        raise ParameterError(f"it has over {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        raise ParameterError(f"it is damaged ({error!s:.200})") from None


def _data_in(url: str) -> bytes:
    if not (heading := DATA_URL.match(url)):
        raise ParameterError(
            f"Forerun opens no URL or path, such as {url!r:.60}. "
            "Send the image itself, as data:image/png;base64,..."
        )
    try:
        return base64.urlsafe_b64decode(url[heading.end() :] + "==")
    except ValueError as error:
        raise ParameterError(f"its data is not base64 ({error})") from None


def _within_limit(image: Image) -> Image:
    width, height = image.size
    if not 0 < width * height <= MOST_PIXELS:
        raise ParameterError(
            f"it has {width} x {height} pixels, and must have from 1 to {MOST_PIXELS:,}"
        )
    return image


def _as_seen(image: Image) -> Image:
    """Turns the image as its EXIF data says, and lays it on white."""
    from PIL import Image as pillow

    image.load()
    with suppress(Exception):  # A viewer passes over damaged EXIF data too.
        image = image.transpose(pillow.Transpose[TURNS[image.getexif()[ORIENTATION]]])
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # A viewer passes over a bad profile too.
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB")
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image) -> Image:
    """Scales grey of 16 or 32 bits, which Pillow's own conversion would clip."""
    from PIL import Image as pillow

    values = np.asarray(image)
    white = 65535
    if image.mode in ("I", "F"):  # These have no range of their own.
        whites = [1, 255] if image.mode == "F" else [255]
        white = next((each for each in whites if np.nanmax(values) <= 1.5 * each), white)
    scale = np.float32(255 / white)
    grey = np.nan_to_num(np.rint(values * scale)).clip(0, 255).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return pillow.fromarray(grey)
