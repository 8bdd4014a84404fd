"""From a file's bytes to the RGB picture that a viewer shows."""

import io
import os
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 80_000_000
MAX_GPU_SIDE = 8192
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


class BadImage(Exception):
    """A file that can't be used. The message says why."""


def read_rgb(path: str | bytes | os.PathLike[str]) -> np.ndarray:
    """An image file as [H, W, 3] uint8: rotated by its EXIF tag, 16 bits scaled, transparency over white."""
    return to_rgb(open_image(read_bytes(path)))


def read_bytes(path: str | bytes | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise BadImage(error.strerror or str(error)) from None


def open_image(content: bytes) -> Image.Image:
    """Read the header alone. The content decides the format, not the file's name."""
    if not content:
        raise BadImage("the file is empty")
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except Exception:
        raise BadImage("it isn't an image in a known format, or its header is cut off") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(too_large)
    return image


def to_rgb(image: Image.Image) -> np.ndarray:
    try:
        image.load()
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImage(f"it is truncated or damaged ({error})") from None
    if _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        # Floats have no fixed range: take the smallest usual one that holds them.
        white = next((top for top in (1, 255) if image.mode == "F" and values.max() <= top), 65535)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def suits_gpu(image: Image.Image, content: bytes) -> bool:
    """Whether nvJPEG gives the same picture as `to_rgb`."""
    if image.format != "JPEG" or image.mode not in ("RGB", "L") or image.info.get("progressive"):
        return False
    layers = image.layer  # type: ignore[attr-defined]
    sampling = [layer[1:3] for layer in layers]
    # nvJPEG takes colours stored as RGB for YCbCr, and decodes a truncated file, both without a word.
    stored_as_rgb = image.info.get("adobe_transform") == 0 or layers[0][0] == ord("R")
    return (
        not (image.mode == "RGB" and stored_as_rgb)
        and content[-64:].rstrip(b"\0\r\n").endswith(b"\xff\xd9")
        and sampling[0] in ((1, 1), (2, 1), (2, 2))
        and all(chroma == (1, 1) for chroma in sampling[1:])
        and max(image.size) <= MAX_GPU_SIDE
        and _orientation(image) == 1
    )


def _orientation(image: Image.Image) -> int:
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers ignore broken EXIF too.
        return 1
    return tag if tag in range(1, 9) else 1


# MAX_PIXELS is the limit that applies, and a camera's odd EXIF is no news.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", message=".*(EXIF|Truncated File Read)", module="PIL")
