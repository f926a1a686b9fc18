"""From a file's bytes to upright RGB pixels, within limits. Only this module imports Pillow."""

import base64
import binascii
import hashlib
import io
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from stretto.base.errors import InputError
from stretto.base.pacing import Pause, never_pause
from stretto.images.sizes import Size

MAX_PICTURES = 100  # in one request
MAX_PIXELS = 8192 * 8192  # of one picture
MAX_TOTAL_PIXELS = 8 * MAX_PIXELS  # of one request's pictures
MAX_SIDE = 65_535
MAX_FILE_BYTES = 256 << 20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_NEARLY_WHITE = 240


class _CostlyPart(NamedTuple):
    """A part of a file that takes few bytes and much time, so a file may not repeat it at will."""

    signature: bytes  # with which the files of its format start
    name: str
    headers: tuple[bytes, ...]  # Each occurrence of one of these counts as such a part.
    most: int


# A scan's marker, the length of its header, and its number of components.
_SCAN_HEADERS = tuple(b"\xff\xda" + bytes([0, 6 + 2 * count, count]) for count in range(1, 5))
_COSTLY_PARTS = (
    # Each scan is a pass over all pixels, progressive or not. Encoders write up to about twenty.
    _CostlyPart(b"\xff\xd8", "scans", _SCAN_HEADERS, 100),
    # Pillow joins these segments in quadratic time.
    _CostlyPart(b"\xff\xd8", "EXIF segments", (b"Exif\0\0",), 256),
    # Each of these chunks may inflate to 1 MiB.
    _CostlyPart(b"\x89PNG", "chunks of metadata", (b"iCCP", b"zTXt", b"iTXt"), 256),
)

# A picture is decoded only under this lock, so that many requests cannot multiply its memory.
_decoding = threading.Lock()


@dataclass(frozen=True)
class Picture:
    """A picture that is known to decode. It holds the file, as the pixels take far more memory."""

    source: bytes | Image.Image
    size: Size  # when it is upright
    digest: bytes

    def resized(self, sizes: Sequence[Size], resampling: str) -> list[NDArray[np.uint8]]:
        """Its pixels as [y][x][channel], resized to each of these sizes from the one before."""
        results = []
        with _opened(self.source, "a picture") as opened:
            image = _upright_rgb(opened)
            for size in sizes:
                image = image.resize(size, Image.Resampling[resampling.upper()])
                results.append(np.asarray(image))
        return results


def read_pictures(
    sources: Sequence[tuple[object, str]], pause: Pause = never_pause
) -> list[Picture]:
    """Check a request's pictures, each of which comes with its field's name for messages.

    A source is a `data:` URL or bare base64, a file's bytes, a `Path` or a PIL image. Every limit
    is checked on the headers, before any pixel is decoded.
    """
    if len(sources) > MAX_PICTURES:
        message = f"the request has {len(sources)} pictures, and may have {MAX_PICTURES}"
        raise InputError(message, "messages")
    files = []
    pixels = 0
    for source, field in sources:
        file = _as_file(source, field)
        with _opened(file, field) as image:
            pixels += image.width * image.height
        files.append((file, field))
        pause()
    if pixels > MAX_TOTAL_PIXELS:
        raise InputError(
            f"the request's pictures have {pixels:,} pixels together, and may have "
            f"{MAX_TOTAL_PIXELS:,}; send fewer or smaller ones",
            "messages",
        )
    pictures = []
    for file, field in files:
        pictures.append(_decoded(file, field))
        pause()
    return pictures


def file_url(path: Path) -> str:
    """The `data:` URL of a picture's file, once that is known to be sound."""
    data = _read_file(path)
    _decoded(data, str(path))
    with _opened(data, str(path)) as image:
        media_type = image.get_format_mimetype()  # type: ignore[attr-defined]
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _as_file(source: object, field: str) -> bytes | Image.Image:
    if isinstance(source, str):
        return _from_base64(source, field)
    if isinstance(source, Path):
        return _read_file(source)
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, Image.Image):
        return source
    raise InputError(f"{field} has no picture; give it as a data: URL", field)


def _from_base64(text: str, field: str) -> bytes:
    header = _DATA_URL.match(text)
    encoded = text[header.end() if header else 0 :].translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except (binascii.Error, ValueError):
        if header:
            raise InputError(f"{field} is not valid base64", field) from None
        raise InputError(
            f"{field} is not inline data, and Stretto fetches no URL and opens no path for a "
            "request; send the picture as data:image/png;base64,...",
            field,
        ) from None


def _read_file(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the picture {path}: {cause}", "messages") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the picture {path} is over {MAX_FILE_BYTES >> 20} MiB", "messages")
    return data


@contextmanager
def _opened(file: bytes | Image.Image, field: str) -> Iterator[Image.Image]:
    """Open a picture whose header is within the limits. Any failure to decode it names `field`."""
    with _decoding, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of large sizes and of damaged EXIF data.
        try:
            image = _open_file(file, field) if isinstance(file, bytes) else file
            _check_size(image, field)
            yield image
        except (InputError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise InputError(f"{field} has over {MAX_PIXELS:,} pixels; shrink it", field) from None
        except UnidentifiedImageError:
            message = f"{field} is not a PNG, JPEG, WebP or GIF picture, or its header is damaged"
            raise InputError(message, field) from None
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise InputError(f"{field} is a damaged picture: {error!s:.100}", field) from None


def _open_file(file: bytes, field: str) -> Image.Image:
    for part in _COSTLY_PARTS:
        if file.startswith(part.signature) and sum(map(file.count, part.headers)) > part.most:
            raise InputError(f"{field} has too many {part.name}; save the picture again", field)
    return Image.open(io.BytesIO(file), "r", _FORMATS)


def _check_size(image: Image.Image, field: str) -> None:
    pixels = image.width * image.height
    if not 0 < pixels <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InputError(
            f"{field} is {image.width} by {image.height} pixels, and a picture may have from 1 to "
            f"{MAX_PIXELS:,} in all and {MAX_SIDE:,} on a side; resize it",
            field,
        )


def _decoded(file: bytes | Image.Image, field: str) -> Picture:
    with _opened(file, field) as opened:
        image = _upright_rgb(opened)
        size = Size(*image.size)
        if isinstance(file, bytes):
            return Picture(file, size, hashlib.sha256(b"file" + file).digest())
        # This copy is safe from the caller's later changes, and has no orientation left to apply.
        pixels = image.tobytes()
        digest = hashlib.sha256(repr(size).encode() + pixels).digest()
        return Picture(Image.frombytes("RGB", size, pixels), size, digest)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it. Of an animation that is the current frame."""
    image.load()
    with suppress(Exception):  # A viewer shows a picture whose EXIF data are damaged as it is.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):
            profile = io.BytesIO(image.info["icc_profile"])
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        return _flattened(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _flattened(image: Image.Image) -> Image.Image:
    """An RGBA picture on white, or on black if white would hide it, as it does a white logo."""
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    is_blank = not any(flat.convert("L").histogram()[:_NEARLY_WHITE])
    if is_blank and image.getbbox():
        flat.paste("black", (0, 0, *flat.size))
        flat.paste(image, mask=image)
    return flat
