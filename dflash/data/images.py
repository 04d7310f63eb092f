"""The images of an example, as servers and data sets give them.

Each becomes a marker on a line of its message's text, with a hash of its bytes. So whatever
compares or hashes conversations takes their images into account.
"""

import base64
import binascii
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import httpx2
from PIL import Image, ImageOps

from dflash.config import DataConfig
from dflash.data.values import IMAGE_TEXT, Unusable, is_filled, maybe_unpacked, plain_name
from dflash.system.files import user_path

MOST_BYTES, MOST_PIXELS = 2**25, 2**25
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
FETCH_SECONDS = 30.0
MARKER = re.compile("\ufdd0([0-9a-f]{24}) ([0-9]+)x([0-9]+)\ufdd1")  # its name, width and height
PLACE = "<image>"  # in a data set's text, for an image of its column
PARTS = "image", "image_url", "input_image"
COLUMN = re.compile(r"(image|img)s?(_(url|path|file|[0-9]+))?")
SOURCES = "bytes", "image_url", "source", "image", "url", "data", "base64", "path"
CONTENTS = "content", "value", "output", "data", "kwargs"  # the keys under which parts may lie
REMOTE, OUTSIDE = "an image at a URL", "an image in another folder"
MISSING, DAMAGED, LARGE = "a missing image", "a damaged image", "too large an image"
IMAGE_FAULTS = REMOTE, OUTSIDE, MISSING, DAMAGED, LARGE

Images = dict[str, bytes]  # by name


class ImageReader:
    """A reader of images: inline, from the folders that are allowed, and if so set from the web."""

    def __init__(self, settings: DataConfig) -> None:
        self.fetches = settings.fetch_images
        self.folders = [Path(), *map(user_path, settings.image_folders)]
        self.beside = Path()  # the folder of the data file that is being read
        self._sizes: dict[str, tuple[int, int]] = {}  # by name: a session repeats its images
        self._places: dict[str, tuple[int, int]] = {}  # by URL, its start and size in `_downloads`

    def marked(self, turns: list[Any], columns: list[Any]) -> tuple[list[Any], Images, list[str]]:
        """The turns with text for their image parts, the images, and the markers left over.

        A part that names no image takes the next of the `columns`.
        """
        found: Images = {}
        lists = (own if isinstance(own, list) else [own] for own in map(maybe_unpacked, columns))
        markers = [self._marker(cell, found) for own in lists for cell in own if is_filled(cell)]
        turns = self._within(turns, found, spare := iter(markers))
        return turns, found, [*dict.fromkeys(spare)]

    def _within(self, value: Any, found: Images, spare: Iterator[str]) -> Any:
        if isinstance(value, list):
            return [self._within(one, found, spare) for one in value]
        if not isinstance(value, dict):
            return value
        if isinstance(own := value.get("images"), list) and isinstance(value.get("content"), str):
            markers = [self._marker(one, found) for one in own]  # as Ollama takes them
            return value | {"content": placed(value["content"], markers)}
        if plain_name(value.get("type")) not in PARTS and value.keys() != {"image"}:
            inner = (key for key in value if plain_name(key) in CONTENTS)
            return value | {key: self._within(value[key], found, spare) for key in inner}
        if not (marker := self._marker(value, found) if _source(value) else next(spare, "")):
            raise Unusable(MISSING, "a part names none, and no column has it")
        return {"type": "text", "text": marker}

    def _marker(self, cell: Any, found: Images) -> str:
        content = self._content(_source(cell))
        if len(content) > MOST_BYTES:
            raise Unusable(LARGE, f"over {MOST_BYTES // 2**20} MiB")
        found[name := name_of(content)] = content
        width, height = self._sizes[name] = self._sizes.get(name) or _size(content)
        return f"\ufdd0{name} {width}x{height}\ufdd1"

    def _content(self, source: Any) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str):
            raise Unusable(MISSING, "it is neither bytes, a path nor a URL")
        try:
            if source.startswith("data:") or IMAGE_TEXT.match(source):
                return base64.b64decode(source.rpartition(",")[2])
            address = urlsplit(source)
            if address.scheme in ("http", "https"):
                return self._fetched(source)
            return self._read(unquote(address.path) if address.scheme == "file" else source)
        except binascii.Error:
            raise Unusable(DAMAGED, "its base64 is cut short") from None
        except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unusable(MISSING, f"it cannot be read ({type(error).__name__})") from None

    def _read(self, name: str) -> bytes:
        """A file's content. A log's paths are its clients' words, so they may not lead anywhere."""
        folders = [_absolute(folder) for folder in (self.beside, *self.folders)]
        paths = [_absolute(folder / name) for folder in folders]
        if not (allowed := [path for path in paths if any(map(path.is_relative_to, folders))]):
            raise Unusable(
                OUTSIDE, f"{name[:200]}; to allow it, name its folder in data.image_folders"
            )
        for path in filter(Path.is_file, allowed):
            with path.open("rb") as file:
                return file.read(MOST_BYTES + 1)
        raise Unusable(
            MISSING, f"{name[:200]} is not beside the data, here, or in data.image_folders"
        )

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
        pieces = [*[""] * len(markers), "".join(pieces) if markers else text]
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


def _absolute(path: Path) -> Path:
    """Without following links, of which a data set's folder may consist."""
    return Path(os.path.normpath(path.absolute()))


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
