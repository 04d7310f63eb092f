"""Servers' logs and batch files, in which an example is a request beside its response."""

from typing import Any

from dflash.data.columns import COLUMNS, Cells
from dflash.data.messages import are_turns
from dflash.data.values import Unusable, is_filled, maybe_unpacked

REQUESTS = ("request", "body", "params", "request_body")
RESPONSES = ("response", "result", "response_body")
ADDRESSES = ("url", "path", "endpoint")
WRAPPERS = ("body", "message")  # of a response, in batch files
PROMPTS = (*COLUMNS["messages"], *COLUMNS["prompt"], "turns")
OUT_OF_TOKENS = ("length", "max_tokens", "incomplete")


def with_request(cells: Cells) -> Cells:
    """The example, with its request's fields as columns. Its response is then `response`."""
    if any(is_filled(cells.values.get(name)) for name in PROMPTS):
        return cells
    for name in REQUESTS:
        request = _object(cells.values.get(name))
        request = _object(request.get("body")) or request
        if request.keys() & {*PROMPTS, "input"}:
            outer = {k: v for k, v in cells.values.items() if k not in (*COLUMNS["input"], "text")}
            logged = next((outer[k] for k in RESPONSES if k in outer), None)
            if _is_for_embeddings(outer, request, _object(logged)):
                raise Unusable("a request for embeddings")
            return Cells(outer | request | {"response": logged}, {name, *RESPONSES}, logged=True)
    if (
        "custom_id" in cells.values
        and cells.values.keys() & {*RESPONSES}
        and "input" not in cells.values
    ):
        raise Unusable(
            "a batch's output has no prompts",
            "give the batch's input file instead; to keep these replies, add each `response` to "
            "the input's line with the same custom_id",
        )
    return cells


def response_turns(cell: Any) -> tuple[list[Any], bool] | None:
    """The turns in an API's response or a list of turns, and whether they were cut off.

    None if the cell is neither.
    """
    body = maybe_unpacked(cell)
    if body and are_turns(body):
        return body, False
    body = _object(body)
    body = next((inner for name in WRAPPERS if (inner := _object(body.get(name)))), body)
    choices = body.get("choices")
    if isinstance(choices, list) and choices and isinstance(first := choices[0], dict):
        if first.keys() & {"message", "finish_reason"} and "delta" not in first:
            turn = {"role": "assistant"} | (
                _object(first.get("message")) or {"content": first.get("text")}
            )
            return [turn], was_cut_off(first)
    elif body.get("output") and are_turns(body["output"]):
        return body["output"], was_cut_off(body)
    elif body.get("role") == "assistant":
        return [body], was_cut_off(body)
    return None


def was_cut_off(fields: dict[str, Any]) -> bool:
    return any(fields.get(k) in OUT_OF_TOKENS for k in ("finish_reason", "stop_reason", "status"))


def _is_for_embeddings(
    outer: dict[str, Any], request: dict[str, Any], response: dict[str, Any]
) -> bool:
    """Whether a logged request is for embeddings. It has `input`, as the Responses API's do."""
    return (
        "encoding_format" in request
        or response.get("object") == "list"
        or any(str(outer.get(name)).endswith("/embeddings") for name in ADDRESSES)
    )


def _object(cell: Any) -> dict[str, Any]:
    value = maybe_unpacked(cell)
    return Cells.of(value).values if isinstance(value, dict) else {}
