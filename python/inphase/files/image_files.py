"""Image files, decoded as a viewer shows them: upright, in RGB, and on white."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from inphase._engine import InputError
from inphase.runtime.limits import MAX_IMAGE_PIXELS
from inphase.runtime.messages import first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and runs another program for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_TURNS |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)
_TOO_LARGE = f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}"


def upright_size(file: "bytes | str | Image") -> tuple[int, int]:
    """The height and width, from the header alone. A string is a path."""
    with _opened(file) as image:
        return image.size if _orientation(image) >= 5 else (image.height, image.width)


def decoded(file: "bytes | str | Image") -> "Image":
    """Of an animation, the first frame."""
    import numpy as np
    from PIL import Image

    with _opened(file) as image:
        turn = _TURNS.get(_orientation(image))
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        image.info.clear()  # or the tag would turn it again
        return image.transpose(Image.Transpose[turn]) if turn else image


def _orientation(image: "Image") -> int:
    from PIL import Image

    if image.format == "TIFF":  # Pillow turns those itself
        return 1
    # Not PNG's own method, which decodes the whole file to look for a tag after the pixels.
    value = Image.Image.getexif(image).get(_ORIENTATION)
    return value if value in _TURNS else 1


@contextmanager
def _opened(file: "bytes | str | Image") -> "Iterator[Image]":
    """Raises InputError with the end of a sentence that starts with the image's name."""
    from PIL import Image, UnidentifiedImageError  # slow to import, and text does without it

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit
    try:
        if isinstance(file, Image.Image):
            image = file
        else:
            image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, "r", _FORMATS)
        try:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(f"{_TOO_LARGE}: {image.width}x{image.height}")
            if image.mode in ("I", "F"):
                raise InputError("has signed or 32-bit values, of no set range; use 8 bits")
            yield image
        finally:
            if image is not file:
                image.close()
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InputError(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    except _DAMAGE as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"cannot be read: {cause}") from None
        raise InputError(f"is damaged ({first_line(error)})") from None
