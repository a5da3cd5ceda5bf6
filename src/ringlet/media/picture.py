"""A picture as a user gives it. Opening one reads only its header, and Pillow decodes it later."""

import base64
import hashlib
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ringlet.errors import InputError

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # No other decoder of Pillow's ever sees a user's bytes.
MAX_BYTES = 50 << 20
MAX_PIXELS = 80_000_000

_T = Image.Transpose
_UPRIGHT = {  # For each EXIF orientation, what undoes it. From 5 on, width and height change places.
    **{2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM},
    **{5: _T.TRANSPOSE, 6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90},
}


class Picture:
    """`size` is the upright picture's width and height, and `digest` a hash of its content."""

    def __init__(self, source: object, name: str = "The picture") -> None:
        """Take a file's bytes, its path, a data URL or a PIL image. Errors speak of it as `name`."""
        if isinstance(source, str) and source.startswith("data:"):
            source = data_of_url(source, name)
        elif isinstance(source, str | os.PathLike):
            name, source = os.fspath(source), read_file(source)
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if not isinstance(source, bytes | Image.Image):
            raise InputError(f"{name} is a {type(source).__name__}. Give a path, bytes or a PIL image.")
        self._source, self._name = source, name
        with self._opened() as image:
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise self._too_large()
            if isinstance(source, Image.Image):
                image.load()  # This turns a TIFF upright, and reads what follows a PNG's pixels.
            elif image.format == "PNG" and (exif := _last_exif_chunk(source)):
                image.info["exif"] = exif
            (width, height), orientation = image.size, _orientation(image)
            self.format, self._turn = image.format, _UPRIGHT.get(orientation)
            self.size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
            if isinstance(source, Image.Image):
                self._source = upright = _as_rgb(image).copy()  # The caller may go on drawing in its own.
                source = repr((upright.size, orientation)).encode() + upright.tobytes()
        self.digest = hashlib.sha256(source).digest()

    def decode(self) -> Image.Image:
        """Return the first frame, upright, in 8-bit RGB, with white behind what is transparent."""
        with self._opened() as image:
            image = _as_rgb(image)
            return image if self._turn is None else image.transpose(self._turn)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self._source
        try:
            yield Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        except UnidentifiedImageError:
            raise InputError(
                f"{self._name} is damaged, or is no PNG, JPEG, WebP, GIF or BMP file. Save it as one of them."
            ) from None
        except Image.DecompressionBombError:
            raise self._too_large() from None
        except InputError:
            raise
        except Exception as error:  # A damaged file raises nearly any error.
            raise InputError(f"{self._name} is damaged ({error}). Save it again.") from None

    def _too_large(self) -> InputError:
        return InputError(f"{self._name} must have from 1 to {MAX_PIXELS:,} pixels. Scale it down.")


def data_of_url(url: str, name: str) -> bytes:
    """Decode a data URL, or bare base64. The MIME type is often wrong, so it is not read."""
    text = url.partition(",")[2] if url.startswith("data:") else url
    try:
        return base64.b64decode(text + "==", altchars=b"-_")  # This skips line breaks and spare padding.
    except ValueError:
        raise InputError(f"{name} is not in base64. Send it as data:image/png;base64,...") from None


def read_file(name: str | os.PathLike[str]) -> bytes:
    if isinstance(name, str) and name.startswith(("http://", "https://")):
        raise InputError(f"{name[:200]} is a URL. Download the picture, and give its path or its bytes.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the picture {str(path)[:200]} ({cause}). Check its path.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. Give a smaller file.")
    return data


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. A picture whose EXIF data is damaged counts as upright."""
    try:
        # A PNG's own `getexif` would decode it, to look behind the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _last_exif_chunk(png: bytes) -> bytes | None:
    """Find a PNG's EXIF data without decoding it. Some programs write that chunk after the pixels."""
    if (start := png.rfind(b"eXIf")) < 0:
        return None
    stop = start + 4 + int.from_bytes(png[start - 4 : start])
    is_chunk = png[stop : stop + 4] == zlib.crc32(png[start:stop]).to_bytes(4)
    return png[start + 4 : stop] if is_chunk else None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys at 255.
        greys, clear = np.asarray(image), image.info.get("transparency", -1)
        shift = 0 if image.mode == "I" and greys.max() < 256 else 8  # The 32-bit mode has no fixed range.
        image = Image.fromarray(np.where(greys == clear, 255, greys >> shift).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")
