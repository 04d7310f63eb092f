"""An example's values: parsed within limits, and without retyping their text."""

import ast
import json
from typing import Any

from dflash.errors import UserError

MAX_EXAMPLE_CHARACTERS = 2**22  # about a million tokens
MAX_DEPTH = 64
MAX_TURNS = 2000
TEXT_PARTS = ("text", "input_text", "output_text")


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
    return Unusable("too large", f"over {MAX_EXAMPLE_CHARACTERS:,} characters; split it")


def too_deep() -> Unusable:
    return Unusable("nested too deeply", f"over {MAX_DEPTH} levels")


def parse(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise Unusable("broken JSON", str(error)) from None


def unpacked(cell: Any) -> Any:
    """A list or an object, which a table may hold as JSON text, or as pandas prints it."""
    if not isinstance(cell, str):
        return cell
    try:
        value = parse(cell) if cell.strip() else None
    except Unusable as problem:
        try:
            value = ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise problem from None
    check_limits(value)
    return value


def check_limits(example: Any) -> None:
    level, characters = [example], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                characters += len(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
        if characters + len(below) > MAX_EXAMPLE_CHARACTERS:
            raise too_large()
        if not (level := below):
            return
    raise too_deep()


def with_numbers(value: Any) -> Any:
    """For tools and their arguments, where a number is a number."""
    if isinstance(value, dict):
        return {str(key): with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_numbers(inner) for inner in value]
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 100 else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def plain_name(name: Any) -> str:
    """A key or a role, whatever its case and padding."""
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def to_text(content: Any) -> str:
    """A cell, or a list of text parts. A missing value is empty."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(map(_part, content))
    if isinstance(content, bool | list | dict):
        raise Unusable("content is not text", type(content).__name__)
    try:
        if isinstance(content, bytes):
            return content.decode()
        return "" if content is None or content != content else str(content).encode().decode()
    except UnicodeError:
        raise Unusable("not UTF-8", "save the file as UTF-8") from None


def _part(part: dict[Any, Any]) -> str:
    named = {plain_name(key): value for key, value in part.items()}
    if plain_name(named.get("type", "text")) not in TEXT_PARTS or "text" not in named:
        raise Unusable("image or other media")
    return to_text(named["text"])
