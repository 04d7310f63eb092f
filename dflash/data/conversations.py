"""Converting an example, in any usual layout, to the conversation that chat templates expect."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dflash.data import logs
from dflash.data.columns import TURN_KEYS, Cells, Columns
from dflash.data.images import COLUMN, DAMAGED, MARKER, PLACE, ImageReader, Images, placed
from dflash.data.messages import Message, MessageParser, are_turns, assistant, says_something
from dflash.data.requests import Stated, stated_sampling
from dflash.data.tags import untagged
from dflash.data.tools import are_calls, is_padded, to_calls, to_tools, with_call_ids
from dflash.data.transcripts import is_transcript, transcript_turns
from dflash.data.values import (
    MAX_TURNS,
    MEDIA,
    NEEDED_FOR_IMAGES,
    Unusable,
    check_limits,
    is_filled,
    maybe_unpacked,
    plain_name,
    to_text,
    unpacked,
    with_numbers,
    without_nulls,
)
from dflash.data.wrappers import as_object

PROMPT_KINDS = "messages", "prompt", "text"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # at least one is the user's
    tools: list[Any] = field(default_factory=list)
    plain: bool = False  # running text, held as one message of the user's
    variables: dict[str, Any] = field(default_factory=dict)  # its own, for the template
    sampling: Stated = field(default_factory=Stated)  # of the request for its last reply
    is_call: bool = False  # one request to a server, whose earlier replies are other calls'
    is_request: bool = False  # it was sent to a server: it is a call, or names a model or sampling
    session: str = ""  # as a column names it
    time: float | None = None  # in seconds since 1970
    templated: bool = False  # its one prompt has been through the target's template
    images: Images = field(default_factory=dict)  # that its messages' markers name

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])

    def without_replies(self, stand_in: str = "") -> list[Message]:
        """The messages, with `stand_in` for each reply that the target would write anew."""
        turns = set(self.reply_turns())
        return [
            {"role": "assistant", "content": stand_in}
            if i in turns and "tool_calls" not in m
            else m
            for i, m in enumerate(self.messages[: max(turns)])
        ]

    def reply_turns(self) -> list[int]:
        """The indices of the messages where the assistant speaks, or is about to."""
        turns = [(i, m["role"]) for i, m in enumerate(self.messages) if m["role"] != "system"]
        pairs = itertools.pairwise([*turns, (len(self.messages), "assistant")])
        spoken = [i for (_, before), (i, role) in pairs if role == "assistant" != before]
        # Only a turn with `weight: 0` keeps that key. It is context, and no reply.
        context = {i for i, message in enumerate(self.messages) if "weight" in message}
        return [i for i in spoken if i not in context] or spoken[-1:]


class ConversationParser:
    """A parser of examples that knows the usual names of columns and roles, and the user's own.

    Unless it `keeps` replies, a fault in a column of replies costs only that column. Without a
    reader of `images`, an example that has one is unusable.
    """

    def __init__(
        self,
        columns: Mapping[Any, str],
        roles: Mapping[str, str],
        keeps: bool = True,
        images: ImageReader | None = None,
    ) -> None:
        self.columns, self.keeps, self.images = Columns(columns), keeps, images
        self.turns = MessageParser(self.columns, roles)

    def checked(self, example: Any) -> Conversation:
        """The conversation of an example that may be too large or too deep."""
        check_limits(example)
        return self.conversation(example)

    def is_turn(self, example: Any) -> bool:
        """Whether an example is one turn of a conversation, and not a whole one."""
        if not isinstance(example, dict) or self.columns.own.keys() & {*PROMPT_KINDS}:
            return False
        fields, own = Cells.of(example).values, self.columns.own
        role, *_ = (*filter(None, map(fields.get, (own.get("role", ""), *TURN_KEYS["role"]))), "")
        has_text = fields.keys() & {own.get("content"), *TURN_KEYS["content"]}
        is_whole = fields.keys() & {*logs.PROMPTS, "input"}
        return bool(has_text and not is_whole) and plain_name(role) in self.turns.roles

    def conversation(self, example: Any) -> Conversation:
        columns = self.columns
        cells = _cells(example, search=columns.own.keys().isdisjoint(PROMPT_KINDS))
        for kind in list(columns.unmatched):
            columns.has_own(cells, kind)
        media = self._image_columns(cells)
        if is_filled(cells.get("previous_response_id")):
            raise Unusable(
                "earlier turns are missing", "it continues a response that the server kept"
            )
        kind, turns = self._turns(cells)
        tools = to_tools(columns.cell(cells, "tools") or _tools_in_turns(turns))
        if tools and (is_padded(tools) or _are_padded(turns)):
            tools, turns = without_nulls(tools), without_nulls(turns)
        turns, images, unplaced = (
            self.images.marked(turns, media) if self.images else (turns, {}, [])
        )
        messages = _with_images(self.turns.messages(turns), unplaced)
        if any(logs.is_redacted(message) for message in messages if message["role"] != "tool"):
            raise Unusable(logs.HIDDEN, "the log has a marker in the place of its text")
        is_open = bool(messages) and messages[-1]["role"] != "assistant"
        if kind != "text":
            messages = self._with_reply(cells, kind, messages, tools)
        variables = self._variables(cells, messages)
        messages, tools = untagged([m for m in messages if m["role"] != "effort"], tools)
        messages = with_call_ids(self._from_first_prompt(cells, kind, messages))
        if self.images:
            _check_markers(messages, images)
        lacking = {
            "tools": not tools,
            "system": messages[0]["role"] != "system",
            "response": self.keeps and kind != "text" and messages[-1]["role"] != "assistant",
        }
        columns.note_unread(cells, {kind for kind, lacks in lacking.items() if lacks})
        sampling = stated_sampling(cells.values, tools)
        session, time = (columns.first(cells, kind) for kind in ("session", "time"))
        answered = is_open and messages[-1]["role"] == "assistant"
        response = as_object(cells.values.get("response"))
        is_call = cells.logged or (answered and kind in ("messages", "input") and len(turns) > 1)
        return Conversation(
            *(messages, tools, kind == "text", variables, sampling),
            is_call=is_call,
            is_request=is_call or bool(sampling) or is_filled(cells.values.get("model")),
            session=str(session) if is_filled(session) else "",
            time=logs.time_of(time or response.get("created") or response.get("created_at")),
            images=images,
        )

    def _image_columns(self, cells: Cells) -> list[Any]:
        """The cells with the example's images. Raises if it has media that cannot be read."""
        columns, is_own = self.columns, self.columns.has_own(cells, "media")
        reads = self.images and not is_own and "media" not in columns.ignored
        names = [name for name in cells.values if reads and COLUMN.fullmatch(name)]
        images = [*map(cells.get, names), *([columns.cell(cells, "media")] if is_own else [])]
        others = [cells.get(name) for name in columns.usual["media"] if name not in names]
        if any(map(_has_media, others if self.images else [*others, *images])):
            advice = "to train on its text alone, set `columns: {media: none}` under data"
            raise Unusable(MEDIA, f"{NEEDED_FOR_IMAGES}; {advice}")
        return [*filter(_has_media, images)]

    def _turns(self, cells: Cells) -> tuple[str, list[Any]]:
        """The kind of column that holds the prompt, and its turns. The user's names come first."""
        columns = self.columns
        chosen = [kind for kind in PROMPT_KINDS if columns.has_own(cells, kind)]
        for kind in chosen or ("messages", "turns", "prompt", "input", "text"):
            if not is_filled(
                cell := self._input(cells) if kind == "input" else columns.cell(cells, kind)
            ):
                continue
            if kind == "text":
                return kind, [{"role": "user", "content": cell}]
            if kind in ("messages", "turns"):
                return kind, _listed(cell, questions=kind == "turns")
            if kind == "prompt" and is_filled(extra := columns.cell(cells, "input")):  # Alpaca's
                advice = "to leave the second out, set `columns: {input: none}` under data"
                cell = f"{to_text(cell)}\n\n{to_text(extra, advice)}"
            listed = maybe_unpacked(cell)
            asked = listed if listed and are_turns(listed) else [{"role": "user", "content": cell}]
            return kind, _earlier(columns.cell(cells, "history")) + asked
        kinds = ("messages", "turns", "prompt", "text")
        if chosen or cells.values.keys() & {name for kind in kinds for name in columns.usual[kind]}:
            raise Unusable("empty")
        raise Unusable("no known column", columns.advice(cells))

    def _input(self, cells: Cells) -> Any:
        """The `input` cell as a prompt, for an example that has no prompt column.

        Beside a `context` column it is a question about that, and the two are joined.
        """
        if not self.columns.has_own(cells, "input") and len(self.columns.usual["input"]) == 2:
            question, passage = cells.get("input"), cells.get("context")
            if isinstance(question, str) and is_filled(question) and is_filled(passage):
                return question if passage == question else f"{to_text(passage)}\n\n{question}"
        return self.columns.cell(cells, "input")

    def _with_reply(
        self, cells: Cells, kind: str, asked: list[Message], tools: list[Any]
    ) -> list[Message]:
        """The messages with their last reply, which may go on from a start that was given."""
        if not (asked and asked[-1]["role"] == "assistant") or kind not in ("messages", "turns"):
            return asked + self._reply(cells, tools)
        start = asked[-1]
        if says_something(start) and not cells.logged:
            return asked
        first, *rest = self._reply(cells, tools) or [assistant("")]
        if not says_something(first) or first["content"] == start["content"]:
            is_prefill = cells.values.get("continue_final_message") in (True, "True", "true")
            return [*asked[:-1], start | {"cut_off": True}] if is_prefill else asked
        whole = first["content"].startswith(start["content"])  # some servers repeat the start
        content = first["content"] if whole else start["content"] + first["content"]
        return [*asked[:-1], start | first | {"content": content}, *rest]

    def _reply(self, cells: Cells, tools: list[Any]) -> list[Message]:
        """The last reply, from a column of its own."""
        try:
            cell = self.columns.cell(cells, "response")
            if not is_filled(cell) and "response" not in self.columns.ignored:
                cell = (
                    cells.values if logs.response_turns({"choices": cells.get("choices")}) else None
                )
            logs.check_succeeded(cells, cell)
            if not is_filled(cell):
                return []
            if are_calls(cell, tools):
                return [assistant("", None, to_calls(cell))]
            turns, cut_off = logs.response_turns(cell) or (None, logs.was_cut_off(cells.values))
            is_object = cells.logged and isinstance(maybe_unpacked(cell), dict)
            if turns is None and (is_object or cells.is_body):
                raise Unusable(logs.NO_REPLY, "its response is an error, or of no known API")
            reasoning = self.columns.cell(cells, "reasoning") if turns is None else None
            advice = "name the reply's text with `columns: {response: PATH}`, as in answers.0"
            said = turns or [assistant(to_text(cell, advice), to_text(reasoning))]
            messages = self.turns.messages(said)
            if any(map(logs.is_redacted, messages)):
                raise Unusable(logs.HIDDEN, "the log has a marker in the place of its reply")
        except Unusable:
            if self.keeps:
                raise
            return []
        return [*messages[:-1], messages[-1] | {"cut_off": True}] if cut_off else messages

    def _variables(self, cells: Cells, messages: list[Message]) -> dict[str, Any]:
        """The example's chat template variables, taken as a server takes them from a request."""
        reasoning = cells.values.get("reasoning")
        efforts = [
            cells.get("reasoning_effort"),
            reasoning.get("effort") if isinstance(reasoning, dict) else None,
            *(message["content"] for message in messages if message["role"] == "effort"),
        ]
        own = unpacked(self.columns.cell(cells, "variables")) or {}
        if not isinstance(own, dict):
            advice = "set `columns: {variables: none}` under data"
            raise Unusable("template variables are not an object", advice)
        effort = {"reasoning_effort": next(filter(is_filled, efforts), None)}
        return (
            {} if "variables" in self.columns.ignored else with_numbers(without_nulls(effort | own))
        )

    def _from_first_prompt(self, cells: Cells, kind: str, messages: list[Message]) -> list[Message]:
        """The system prompt, and the messages from the user's first one on.

        A greeting before the user has spoken is not a reply, and many templates refuse it.
        """
        first = next((i for i, turn in enumerate(messages) if turn["role"] == "user"), None)
        if first is None or not messages[first]["content"].strip():
            raise Unusable("empty")
        opening = [m for m in messages[:first] if m["role"] == "system" and says_something(m)]
        if not opening:
            cell = self.columns.cell(cells, "system")
            if cell is None and kind == "input" and "system" not in self.columns.ignored:
                cell = cells.get("instructions")  # the Responses API's
            advice = "to leave it out, set `columns: {system: none}` under data"
            if (system := to_text(cell, advice).removeprefix("SYSTEM: ")).strip():
                opening = [{"role": "system", "content": system}]
        return opening + messages[first:]


def _has_media(cell: Any) -> bool:
    return is_filled(cell) and cell != "[]"


def _with_images(messages: list[Message], markers: list[str]) -> list[Message]:
    """The messages with a column's images: where the user's turns say, or else in the first."""
    markers = [one for one in markers if not any(one in m["content"] for m in messages)]
    asked = [at for at, message in enumerate(messages) if markers and message["role"] == "user"]
    counts = [messages[at]["content"].count(PLACE) for at in asked]
    left, messages = iter(markers), [*messages]
    for at, count in zip(asked, counts if sum(counts) == len(markers) else [None], strict=False):
        text = placed(messages[at]["content"], [*itertools.islice(left, count)])
        messages[at] = messages[at] | {"content": text}
    return messages


def _check_markers(messages: list[Message], images: Images) -> None:
    for message in messages:
        names = {marker[1] for marker in MARKER.finditer(message["content"])}
        if names - images.keys():
            raise Unusable(DAMAGED, "its text has a marker of one")
        if names and message["role"] == "assistant":
            raise Unusable(MEDIA, "a reply has an image")


def _cells(example: Any, search: bool) -> Cells:
    if isinstance(example, str):  # a prompt alone, or an example that was encoded twice
        example = unpacked(example) if example.lstrip().startswith('{"') else {"prompt": example}
    example = {"messages": example} if isinstance(example, list) else example
    if not isinstance(example, dict):
        raise Unusable("not a JSON object")
    return logs.with_request(Cells.of(example), search)


def _listed(cell: Any, questions: bool) -> list[Any]:
    """The list of turns that a cell holds.

    With `questions`, bare strings are as in MT-Bench: the user's turns, without the replies between
    them.
    """
    turns = transcript_turns(cell) if is_transcript(cell) else unpacked(cell)
    if isinstance(turns, dict) and turns and all(isinstance(v, list) for v in turns.values()):
        columns = zip(*turns.values(), strict=False)  # as datasets stores a sequence of objects
        return [dict(zip(turns, values, strict=True)) for values in columns]
    if not isinstance(turns, list):
        raise Unusable("messages are not a list")
    texts = [t["content"] if isinstance(t, dict) and t.keys() == {"content"} else t for t in turns]
    if not all(isinstance(text, str) for text in texts):
        return turns
    if questions:
        texts = [text for question in texts[:MAX_TURNS] for text in (question, "")][:-1]
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _earlier(history: Any) -> list[Any]:
    """The turns of Alpaca's `history`."""
    pairs = unpacked(history) or []
    if are_turns(pairs):
        return pairs
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        advice = "to leave it out, set `columns: {history: none}` under data"
        raise Unusable("history is not a list of pairs", advice)
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": text} for pair in turns for role, text in pair]


def _tools_in_turns(turns: list[Any]) -> Any:
    """The tools that one of the first two turns lists, if any.

    Some data sets list them in the system's turn, or in the user's first.
    """
    early = (turn for turn in turns[:2] if isinstance(turn, dict))
    return next((listed for t in early if (listed := t.get("functions") or t.get("tools"))), None)


def _are_padded(turns: list[Any]) -> bool:
    """Whether all turns have the same keys, padded with nulls as Arrow leaves them."""
    keys = {frozenset(turn) if isinstance(turn, dict) else None for turn in turns}
    return len(keys) == 1 and None not in keys and turns[0].get("tool_calls", ...) is None
