"""Servers' logs and batch files, in which an example is a request beside its response."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from dflash.data.columns import COLUMNS, Cells
from dflash.data.messages import Message, are_turns
from dflash.data.streams import joined_stream
from dflash.data.values import Unusable, is_filled, maybe_unpacked, parse
from dflash.data.wrappers import as_object, current_branch, inner_request

REQUESTS = ("request", "body", "params", "request_body")
RESPONSES = ("response", "result", "response_body")
OUTPUTS = ("output", "outputs")  # of a trace
ADDRESSES = ("url", "path", "endpoint")
STATUSES = ("status_code", "statuscode", "status", "http_status", "response_status", "level")
WRAPPERS = ("body", "message", "value")  # of a response, in batch files and traces
PROMPTS = (*COLUMNS["messages"], *COLUMNS["prompt"], "turns")
OUT_OF_TOKENS = ("length", "max_tokens", "incomplete")
NOTHING = ("{}", "[]", "null")  # as a table holds an empty cell of JSON
SEARCHED = 3  # levels of objects, in a column of no known name

FAILED = re.compile(r"(?i)[45]\d\d(\.0)?|error|fail(ed|ure)?")
ERROR_PAGE = re.compile(r"(?is)\s*<(!doctype |)html.{0,400}?<title>[^<]*\b[45]\d\d\b")
REDACTED = re.compile(r"(?i)[\[<*_ ]+(redacted|masked)[\]>*_ ]+|redacted([-_ ]by[-_ ]\w+)?|\*{3,}")
TRUNCATED = "litellm_truncated"  # it stands in the middle of a long text
MOMENT = TypeAdapter(datetime)
# The reasons for which any log has lines that are of no use.
LOG_FAULTS = NO_REPLY, HIDDEN, EMBEDDINGS = "no reply", "redacted", "a request for embeddings"


def with_request(cells: Cells, search: bool = True) -> Cells:
    """The example, with its request's fields as columns. Its response is then `response`.

    With `search`, a request is also looked for in columns of no known name.
    """
    values = cells.values
    if any(is_filled(cell := values.get(name)) and cell not in NOTHING for name in PROMPTS):
        return cells
    for name in REQUESTS:
        request = as_object(values.get(name))
        request = as_object(request.get("body")) or request
        if request.keys() & {*PROMPTS, "input"}:
            return _unwrapped(values, name, request)
    if search and (branch := current_branch(values)):
        return Cells(values | {"messages": branch}, {*values})
    # An input that holds no request is a prompt, however deep a request may lie in it.
    given = [name for name in ("input", "text") if is_filled(values.get(name))]
    for name in (given or values) if search else ():
        is_reply = name in (*RESPONSES, *OUTPUTS)
        if not is_reply and (request := inner_request(values[name], 0 if given else SEARCHED)):
            return _unwrapped(values, name, request)
    if "custom_id" in values and values.keys() & {*RESPONSES} and "input" not in values:
        raise Unusable(
            "a batch's output has no prompts",
            "give the batch's input file instead; to keep these replies, add each `response` to "
            "the input's line with the same custom_id",
        )
    return cells


def _unwrapped(values: dict[str, Any], holder: str, request: dict[str, Any]) -> Cells:
    hidden = *COLUMNS["input"], "text", *OUTPUTS
    outer = {name: value for name, value in values.items() if name not in hidden}
    named = next((name for name in (*RESPONSES, *OUTPUTS) if name in values), "")
    response = values.get(named) or _inner_response(values)
    if _is_for_embeddings(outer, request, as_object(response)):
        raise Unusable(EMBEDDINGS)
    if named in OUTPUTS and isinstance(values[holder], str) and str(response).startswith('"'):
        with suppress(Unusable):  # a tracer that stores its input as JSON stores a text so too
            response = parse(response)
    is_call = bool(named or response or holder in REQUESTS or "model" in request)
    fields = outer | request | ({"response": response} if is_call else {})
    return Cells(fields, {holder, *RESPONSES}, is_call, is_body=named == "response_body")


def _inner_response(fields: dict[str, Any], depth: int = SEARCHED) -> Any:
    """A completion that lies among these fields, under a name that is not known."""
    for inner in filter(None, map(as_object, fields.values())) if depth else ():
        if found := inner if "choices" in inner else _inner_response(inner, depth - 1):
            return found
    return None


def check_succeeded(cells: Cells, response: Any) -> None:
    """Refuse the response of a call that failed, by its status or since it is a proxy's page."""
    statuses = (str(cells.values.get(name)).strip() for name in STATUSES)
    is_page = isinstance(response, str) and ERROR_PAGE.match(response)
    if cells.logged and (is_page or any(map(FAILED.fullmatch, statuses))):
        raise Unusable(NO_REPLY, "the call failed")


def is_redacted(message: Message) -> bool:
    text = message["content"]
    return bool(len(text) < 40 and REDACTED.fullmatch(text.strip())) or TRUNCATED in text


def time_of(cell: Any) -> float | None:
    """A time as seconds since 1970, from ISO 8601 or such a number. With no zone, it is UTC."""
    with suppress(ValueError, OverflowError):
        moment = MOMENT.validate_python(cell.strip() if isinstance(cell, str) else cell)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return None


def response_turns(cell: Any) -> tuple[list[Any], bool] | None:
    """The turns in an API's response or a list of turns, and whether they were cut off.

    None if the cell is neither.
    """
    body: Any = joined_stream(cell) or maybe_unpacked(cell)
    if body and are_turns(body):
        return body, False
    body = as_object(body)
    body = next((inner for name in WRAPPERS if (inner := as_object(body.get(name)))), body)
    choices = body.get("choices")
    if isinstance(choices, list) and choices and isinstance(first := choices[0], dict):
        if first.keys() & {"message", "finish_reason"} and "delta" not in first:
            turn = {"role": "assistant"} | (
                as_object(first.get("message")) or {"content": first.get("text")}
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
