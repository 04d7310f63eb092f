"""The images of an example, as servers and data sets give them.

Each becomes a marker on a line of its message's text, with a hash of its bytes. So whatever
compares or hashes conversations takes their images into account.
"""

import base64
import hashlib
import io
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import httpx2
from PIL import Image, ImageOps

from dflash.data.values import Unusable, is_filled, maybe_unpacked, plain_name

MOST_BYTES, MOST_PIXELS = 2**25, 2**25
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
FETCH_SECONDS = 30.0
MARKER = re.compile("\ufdd0([0-9a-f]{24}) ([0-9]+)x([0-9]+)\ufdd1")  # its name, width and height
PLACE = "<image>"  # in a data set's text, for an image of its column
PARTS = "image", "image_url", "input_image"
SOURCES = "bytes", "image_url", "source", "image", "url", "data", "base64", "path"
CONTENTS = "content", "value", "output", "data", "kwargs"  # the keys under which parts may lie
REMOTE = "an image at a URL"
MISSING, DAMAGED, LARGE = "a missing image", "a damaged image", "too large an image"
IMAGE_FAULTS = REMOTE, MISSING, DAMAGED, LARGE

Images = dict[str, bytes]  # by name


class ImageReader:
    """A reader of images from data URLs, files and columns, and if it `fetches` from the web."""

    def __init__(self, fetches: bool = False) -> None:
        self.fetches = fetches
        self.beside = Path()  # the folder of the data file that is being read
        self._places: dict[str, tuple[int, int]] = {}  # by URL, its start and size in `_downloads`

    def marked(self, turns: list[Any], column: Any) -> tuple[list[Any], Images, list[str]]:
        """The turns with text for their image parts, the images, and the markers left over.

        A part that names no image takes the next of the `column`.
        """
        found: Images = {}
        listed = maybe_unpacked(column)
        cells = listed if isinstance(listed, list) else [listed]
        spare = iter([self._marker(cell, found) for cell in cells if is_filled(cell)])
        return self._within(turns, found, spare), found, [*spare]

    def _within(self, value: Any, found: Images, spare: Iterator[str]) -> Any:
        if isinstance(value, list):
            return [self._within(one, found, spare) for one in value]
        if not isinstance(value, dict):
            return value
        if plain_name(value.get("type")) not in PARTS:
            inner = (key for key in value if plain_name(key) in CONTENTS)
            return value | {key: self._within(value[key], found, spare) for key in inner}
        if not (marker := self._marker(value, found) if _source(value) else next(spare, "")):
            raise Unusable(MISSING, "a part names none, and no column has it")
        return {"type": "text", "text": marker}

    def _marker(self, cell: Any, found: Images) -> str:
        content = self._content(_source(cell))
        if len(content) > MOST_BYTES:
            raise Unusable(LARGE, f"over {MOST_BYTES // 2**20} MiB")
        width, height = _size(content)
        found[name := name_of(content)] = content
        return f"\ufdd0{name} {width}x{height}\ufdd1"

    def _content(self, source: Any) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str):
            raise Unusable(MISSING, "it is neither bytes, a path nor a URL")
        try:
            if source.startswith("data:"):
                return base64.b64decode(source.partition(",")[2])
            address = urlsplit(source)
            if address.scheme in ("http", "https"):
                return self._fetched(source)
            name = unquote(address.path) if address.scheme == "file" else source
            for path in filter(Path.is_file, (self.beside / name, Path(name))):
                with path.open("rb") as file:
                    return file.read(MOST_BYTES + 1)
        except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unusable(MISSING, f"it cannot be read ({type(error).__name__})") from None
        raise Unusable(MISSING, f"{name[:200]} is neither beside the data nor in this folder")

    def _fetched(self, url: str) -> bytes:
        """A URL's content. It is kept, so that every pass over the data sees the same."""
        if not self.fetches:
            raise Unusable(REMOTE, "to have such images fetched, set `data: {fetch_images: true}`")
        file = self._downloads
        if url not in self._places:
            start, size = file.seek(0, io.SEEK_END), 0
            with httpx2.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as answer:
                for chunk in answer.raise_for_status().iter_bytes():
                    if (size := size + file.write(chunk)) > MOST_BYTES:
                        break
            self._places[url] = start, size
        file.seek(self._places[url][0])
        return file.read(self._places[url][1])

    @cached_property
    def _downloads(self) -> IO[bytes]:
        return tempfile.TemporaryFile()  # it has no name, so it goes with the process


def placed(text: str, markers: list[str]) -> str:
    """A text with the images of a column: where it names their places, or else before it."""
    pieces = re.split(rf"\n?{PLACE}\n?", text)
    if len(pieces) != len(markers) + 1:
        pieces = [*[""] * len(markers), text]
    lines = (line for pair in zip(pieces, [*markers, ""], strict=True) for line in pair)
    return "\n".join(filter(None, lines))


def as_parts(text: str) -> list[dict[str, str]]:
    """A message's text as the list of parts that a chat template takes."""
    parts: list[dict[str, str]] = []
    for index, piece in enumerate(pieces := MARKER.split(text)[:: MARKER.groups + 1]):
        piece = piece.removeprefix("\n") if index else piece
        piece = piece.removesuffix("\n") if index < len(pieces) - 1 else piece
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]


def name_of(content: bytes) -> str:
    """A hash of three numbers of 30 bits, which tokens/images.py stores as tokens."""
    digest = hashlib.blake2b(content, digest_size=12).digest()
    return bytes(byte if at % 4 else byte & 0x3F for at, byte in enumerate(digest)).hex()


def _source(cell: Any) -> Any:
    """The bytes, path or URL in a part or a cell, however deep its API nests that."""
    while isinstance(cell, dict):
        key = next((key for key in SOURCES if is_filled(cell.get(key))), None)
        cell = cell.get(key)
        if key in ("data", "base64") and isinstance(cell, str) and not cell.startswith("data:"):
            return f"data:;base64,{cell}"
    return cell


def _size(content: bytes) -> tuple[int, int]:
    """An image's width and height when it is upright. All of it is decoded, to find damage."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height <= MOST_PIXELS:
                return ImageOps.exif_transpose(image).size
    except Image.DecompressionBombError:
        pass
    except Exception:  # each format's decoder has its own
        raise Unusable(DAMAGED, f"it is cut short, or none of {', '.join(FORMATS)}") from None
    raise Unusable(LARGE, f"over {MOST_PIXELS:,} pixels")
