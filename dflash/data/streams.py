"""Streamed responses: their chunks joined into the response that they stand for."""

import re
from collections import defaultdict
from typing import Any

from dflash.data.values import Unusable, maybe_unpacked

EVENT_STREAM = re.compile(r"\s*(:.*\n\s*)*(event: ?\S+\s*\n\s*)?data: ?\{")
DATA = re.compile(r"(?m)^(?:data: ?)?(\{.*\})\s*$")
IDENTIFYING = ("role", "id", "type", "name", "index")  # a later chunk may repeat these


def joined_stream(cell: Any) -> dict[str, Any] | None:
    """The response in a cell of server-sent events, or of chunks in a list or on lines.

    None if the cell holds no stream.
    """
    chunks = maybe_unpacked(cell)
    is_events = isinstance(chunks, str) and bool(EVENT_STREAM.match(chunks))
    if isinstance(chunks, str) and (is_events or chunks.startswith("{")):
        chunks = list(map(maybe_unpacked, DATA.findall(chunks)))
    if not (isinstance(chunks, list) and chunks and all(isinstance(c, dict) for c in chunks)):
        return None
    kinds = {str(chunk.get("type")).partition(".")[0] for chunk in chunks}
    if any(isinstance(chunk.get("choices"), list) and _is_chunk(chunk) for chunk in chunks):
        join = _of_choices
    elif "response" in kinds:
        join = _of_response_events
    elif "message_start" in kinds:
        join = _of_message_events
    else:
        return None
    try:
        whole = None if any(chunk.get("error") for chunk in chunks) else join(chunks)
    except (LookupError, TypeError, AttributeError):
        whole = None
    if whole is None:
        raise Unusable("no reply", "its stream broke off, or is of no known API")
    return whole


def _is_chunk(chunk: dict[str, Any]) -> bool:
    is_text = chunk.get("object") == "text_completion"
    return is_text or any(isinstance(one, dict) and "delta" in one for one in chunk["choices"])


def _of_choices(chunks: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Join OpenAI's chunks, of the first choice alone."""
    message: dict[str, Any] = {}
    calls, reason = defaultdict[str, dict[str, Any]](dict), None
    for choice in (one for chunk in chunks for one in chunk.get("choices") or []):
        if str(choice.get("index") or 0) == "0":
            delta = dict(choice.get("delta") or {"content": choice.get("text")})
            for call in delta.pop("tool_calls", None) or []:
                _extend(calls[str(call.get("index", call.get("id")))], call)
            _extend(message, delta)
            reason = choice.get("finish_reason") or reason
    message = {"content": "", **message, "tool_calls": [*calls.values()]}
    return {"choices": [{"message": message, "finish_reason": reason}]} if reason else None


def _of_response_events(chunks: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The Responses API's last event holds the whole response."""
    ends = ("response.completed", "response.incomplete")
    return next((event["response"] for event in chunks if event["type"] in ends), None)


def _of_message_events(chunks: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Join Anthropic's events."""
    blocks, reason = defaultdict[str, dict[str, Any]](dict), None
    for event in chunks:
        if event["type"].startswith("content_block"):
            _extend(blocks[event["index"]], event.get("content_block") or event.get("delta") or {})
        elif event["type"] == "message_delta":
            reason = event["delta"].get("stop_reason")
    for block in blocks.values():
        if arguments := block.pop("partial_json", None):
            block["input"] = arguments
    whole = {"role": "assistant", "content": [*blocks.values()], "stop_reason": reason}
    return whole if reason else None


def _extend(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for key, value in piece.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif isinstance(value, str) and key not in IDENTIFYING:
            whole[key] = whole.get(key, "") + value
        elif value:
            whole.setdefault(key, value)
