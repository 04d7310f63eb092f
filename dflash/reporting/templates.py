"""The Jinja templates beside this file. In HTML, every value is escaped."""

import html
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from dflash.system.files import size_text
from dflash.system.progress import duration


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return "n/a" if value is None else f"{value:,.{digits}f}{unit}"


def span(interval: list[float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else ""


def markdown(text: str) -> str:
    """Escape a name for Markdown, on one line: it never becomes HTML, a link or a table's edge."""
    return re.sub(r"[\[\]|`\\]", r"\\\g<0>", html.escape(" ".join(text.splitlines()), quote=False))


def render(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("dflash", "reporting"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "number": number,
        "duration": duration,
        "span": span,
        "size": size_text,
        "markdown": markdown,
    }
    return environment.get_template(name).render(values)
