"""An example's values: parsed within limits, and without retyping their text."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dflash.errors import UserError

MAX_EXAMPLE_CHARACTERS = 2**22  # about a million tokens
MAX_LINE_CHARACTERS = 2**24  # of an example in JSONL, with its images
IMAGE_BYTES = b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8"  # how PNG, JPEG, WebP and GIF begin
IMAGE_TEXT = re.compile(
    r"(?:iVBOR|\\?/9j\\?/|UklGR|R0lGOD)[A-Za-z0-9+/\\=]{32,}"
)  # those, in base64
MAX_DEPTH = 64
MAX_TURNS = 2000
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
MEDIA = "image or other media"
NEEDED_FOR_IMAGES = (
    "only images are read: by a target that can, in vLLM, and at URLs under data.fetch_images"
)
MAX_LITERAL_VALUES = 100_000  # Python's parser takes most of a kilobyte for each
QUOTED = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""")
OBJECT_OR_LIST = re.compile(r"""\s*(\{\s*["']|\[\s*[{"'])""")


class Unusable(UserError):
    """An example that cannot be used. These are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Number(str):
    """A JSON number as it was written: the answer 4.50 must not become 4.5."""


DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False
)


def too_large() -> Unusable:
    return Unusable(
        "too large",
        f"over {MAX_EXAMPLE_CHARACTERS:,} characters; split it, or give its images as files",
    )


def text_length(value: str | bytes) -> int:
    """A value's length, without any images that it holds."""
    if isinstance(value, bytes):
        return 0 if value.startswith(IMAGE_BYTES) else len(value)
    return len(IMAGE_TEXT.sub("", value) if len(value) > 2**16 else value)


def too_deep() -> Unusable:
    return Unusable("nested too deeply", f"over {MAX_DEPTH} levels")


def check_not_joined(line: str, number: int) -> None:
    """Refuse a byte-order mark where an example should begin. Decoding removed the file's own."""
    if line.startswith("\N{BYTE ORDER MARK}"):
        raise Unusable(
            f"line {number} begins with a byte-order mark, as when files are joined with `cat`. "
            "Name the separate files as sources instead"
        )


def parse(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise Unusable("broken JSON", str(error)) from None


def unpacked(cell: Any) -> Any:
    """Parse a cell that holds a list or an object as JSON text, or as pandas prints it."""
    if not isinstance(cell, str):
        return cell
    try:
        value = parse(cell) if cell.strip() else None
    except Unusable as problem:
        if OBJECT_OR_LIST.match(cell) and re.search(r"[}S]\s+[{S]|array\(", QUOTED.sub("S", cell)):
            raise Unusable(
                "a printed NumPy array",
                "it has no commas, and may be cut short; save the table as Parquet or JSONL",
            ) from None
        if (value := literal(cell, ast.literal_eval)) is None:
            raise problem from None
    check_limits(value)
    return value


def maybe_unpacked(cell: Any) -> Any:
    """Parse a cell as `unpacked` does if it holds a list or an object. Plain text stays."""
    if isinstance(cell, str) and OBJECT_OR_LIST.match(cell):
        with suppress(Unusable):
            return unpacked(cell)
    return cell


def literal(text: str, read: Callable[[Any], Any], mode: str = "eval") -> Any:
    """Parse text as Python and apply `read` to its AST. None if that fails. Nothing is run."""
    if len(QUOTED.sub("S", text)) > 2 * MAX_LITERAL_VALUES:
        raise Unusable("too large", "as Python prints it; save it as JSON")
    try:
        return read(ast.parse(text.strip(), mode=mode))
    except (ValueError, SyntaxError, TypeError, AttributeError, MemoryError, RecursionError):
        return None


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell not in (None, [], {})


def without_nulls(value: Any) -> Any:
    """A value without its objects' null fields. Arrow gives every object the keys of all others."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def check_limits(example: Any) -> None:
    level, characters = [example], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                characters += text_length(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
        if characters + len(below) > MAX_EXAMPLE_CHARACTERS:
            raise too_large()
        if not (level := below):
            return
    raise too_deep()


def with_numbers(value: Any) -> Any:
    """A value with each `Number` made a real number, as tools and their arguments need."""
    if isinstance(value, dict):
        return {str(key): with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_numbers(inner) for inner in value]
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 100 else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def plain_name(name: Any) -> str:
    """Normalize a key or a role: lower case, no padding, and underscores for spaces."""
    return "_".join(str(name).lower().split())


def to_text(content: Any, advice: str = "") -> str:
    """The text of a cell, or of a list of text parts, joined by newlines as servers do.

    A missing value is empty.
    """
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "\n".join(map(_part, content))
    if isinstance(content, bool | list | dict):
        raise Unusable(
            "content is not text", "; ".join(filter(None, [type(content).__name__, advice]))
        )
    try:
        if isinstance(content, bytes):
            return content.decode()
        return "" if content is None or content != content else str(content).encode().decode()
    except UnicodeError:
        raise Unusable("not UTF-8", "save the file as UTF-8") from None


def _part(part: dict[Any, Any]) -> str:
    named = {plain_name(key): value for key, value in part.items()}
    kind = plain_name(named.get("type") or "text")
    key = "refusal" if kind == "refusal" else "text"
    if kind in TEXT_PARTS and key in named:
        return to_text(named[key])
    if re.search("image|audio|video|file|document", " ".join([kind, *named])):
        raise Unusable(MEDIA, NEEDED_FOR_IMAGES)
    raise Unusable(
        "content is not text", f"a part of type {kind[:40]}, with {', '.join(named)[:99]}"
    )
