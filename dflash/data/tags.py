"""Tools, calls and results that stand in a conversation's text, in the tags of Hermes and Qwen.

They are taken out, so that the target's template writes them in its own way, and once.
"""

import re
from contextlib import suppress
from typing import Any

from dflash.data.messages import Message, assistant
from dflash.data.tools import to_calls, to_tools
from dflash.data.values import Unusable

ABOUT_TOOLS = re.compile(r"</?tools>|</?tool_call>")


def untagged(messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
    """Turn the tagged tools, calls and results in the messages' text into structured ones.

    A conversation with neither tools nor a tool's turn only speaks of tags, and stays as it is.
    """
    if not (tools or any(message["role"] == "tool" for message in messages)):
        return messages, tools
    found: list[Message] = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "system" and (listed := _listed_tools(text)):
            paragraphs = text.partition("# Tools\n")[0].split("\n\n")
            own = "\n\n".join(p for p in paragraphs if not ABOUT_TOOLS.search(p)).strip()
            found, tools = [*found, message | {"content": own}], tools or listed
        elif role == "assistant" and (calls := _calls(text)) and "tool_calls" not in message:
            said = assistant(_outside("tool_call", text), message.get("reasoning_content"), calls)
            found.append(message | said)
        elif role in ("user", "tool") and text.strip() and not _outside("tool_response", text):
            results = _inside("tool_response", text)
            named = message if len(results) == 1 else {}
            found += [named | {"role": "tool", "content": result} for result in results]
        else:
            found.append(message)
    return found, tools


def _listed_tools(text: str) -> list[Any]:
    """The tools inside a text's <tools> tags, written as one list or a tool on each line."""
    for listing in filter(None, _inside("tools", text)):
        for form in (listing, listing.splitlines()):
            with suppress(Unusable):
                return to_tools(form)
    return []


def _calls(text: str) -> list[dict[str, Any]]:
    """The calls inside a text's <tool_call> tags, if they are in JSON.

    Others are in some model's own syntax, and stay as it wrote them.
    """
    try:
        return to_calls(_inside("tool_call", text))
    except Unusable:
        return []


def _inside(tag: str, text: str) -> list[str]:
    pieces = (piece.partition(f"</{tag}>") for piece in text.split(f"<{tag}>")[1:])
    return [inner.strip() for inner, closed, _ in pieces if closed]


def _outside(tag: str, text: str) -> str:
    first, *rest = text.split(f"<{tag}>")
    return "".join([first, *(piece.split(f"</{tag}>", 1)[-1] for piece in rest)]).strip()
