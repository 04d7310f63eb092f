"""Finding an example's cells: by their usual names, or by the user's names and paths."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dflash.data.transcripts import is_transcript
from dflash.data.values import Unusable, is_filled, maybe_unpacked, plain_name

COLUMNS = {  # what a column holds, and the names that it goes by
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "input": ("input", "context"),
    "response": ("response", "answer", "output", "completion", "generated_message"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "text": ("text",),
    "turns": ("turns",),
    "history": ("history",),
    "variables": ("chat_template_kwargs",),
    "media": ("image", "images", "video", "videos", "audio", "audios"),
}
TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value", "text")}
OF_A_CALL = {  # these say nothing of an example's layout
    "session": ("session_id", "sessionid", "session", "conversation_id", "thread_id", "chat_id"),
    "time": ("timestamp", "time", "ts", "start_time", "starttime", "created_at", "created"),
}
IGNORED = "none"
# In a column named `reasoning` or `thinking`, these are a setting and no thought.
FLAG = re.compile(
    r"(?i)on|off|true|false|yes|no|none|auto|(en|dis)abled|minimal|low|medium|x?high|\d+"
)
HINTS = {  # in the name of a column that was not read
    "tools": re.compile(r"(^|_)(tools|functions|(tool|function)_(def|spec|schema|list)[a-z]*)$"),
    "system": re.compile(r"(^|_)(sys(tem)?(_?(prompt|message|msg|text))?|instructions?|preamble)$"),
    "response": re.compile(
        r"(^|_)(responses?|reply|answers?|completions?|outputs?|chosen|generations?|solution|"
        r"assistant|choices)(_(text|message))?$"
    ),
    "prompt": re.compile(r"(^|_)(query|ask|problem|prompts?|questions?|user|human|task)(_text)?$"),
}


class Clash:
    """A marker that replaces the cell when two columns have one name and different values."""


@dataclass
class Cells:
    """The fields of an example, or of one of its turns, by their normalized names."""

    values: dict[str, Any]
    read: set[str] = field(default_factory=set)
    logged: bool = False  # it is a request, with its response
    is_body: bool = False  # that is the body of an HTTP response, and so never bare text

    @classmethod
    def of(cls, example: Mapping[Any, Any]) -> "Cells":
        values: dict[str, Any] = {}
        for key, value in example.items():
            if not is_filled(values.get(name := plain_name(key))):
                values[name] = value
            elif is_filled(value) and value != values[name]:
                values[name] = Clash
        return cls(values)

    def get(self, name: str) -> Any:
        self.read.add(name)
        if (value := self.values.get(name)) is Clash:
            raise Unusable("ambiguous columns", f"two columns are named {name}; rename one")
        return value

    def follow(self, path: str) -> Any:
        """The value at a column name, or at a dotted path through objects, lists and JSON text.

        Raises LookupError if there is none.
        """
        if path in self.values:
            return self.get(path)
        value: Any = self.values
        for step in _steps(path):
            value = maybe_unpacked(value)
            if isinstance(value, list) and re.fullmatch(r"-?\d+", step):
                value = value[int(step)]
            else:
                value = (Cells.of(value).values if isinstance(value, dict) else {})[step]
        self.read.add(".".join(_steps(path)))
        return value


class Columns:
    """The data.columns setting, with which of its names matched and which columns went unread."""

    def __init__(self, columns: Mapping[Any, str]) -> None:
        named = {kind: plain_name(name) for kind, name in columns.items()}
        self.own = {kind: name for kind, name in named.items() if name != IGNORED}
        self.ignored = named.keys() - self.own.keys()
        self.unmatched = dict(self.own)
        self.unread: dict[str, str] = {}  # by path, the kind of column that it seems to be
        self.names = {name for names in COLUMNS.values() for name in names}
        self.names |= {name for path in self.own.values() for name in (path, *_steps(path)[:1])}
        taken = {name for kind, name in self.own.items() if kind in COLUMNS}
        free = {kind: [name for name in COLUMNS[kind] if name not in taken] for kind in COLUMNS}
        within = {step for path in self.own.values() for step in _steps(path)[:1]}
        free["input"] = [name for name in free["input"] if name not in within]
        self.usual = free | {kind: list(names) for kind, names in (TURN_KEYS | OF_A_CALL).items()}
        self.usual |= {kind: [] for kind in self.ignored}

    def has_own(self, cells: Cells, kind: str) -> bool:
        if kind in self.own:
            with suppress(LookupError):
                cells.follow(self.own[kind])
                self.unmatched.pop(kind, None)
                return True
        return False

    def cell(self, cells: Cells, kind: str) -> Any:
        if self.has_own(cells, kind):
            return cells.follow(self.own[kind])
        names = [n for n in self.usual[kind] if n in cells.values and is_filled(cells.get(n))]
        if kind == "reasoning":
            names = [name for name in names if not _is_flag(cells.values[name])]
        if len(names) > 1 and any(cells.values[name] != cells.values[names[0]] for name in names):
            choice = f"choose one with `columns: {{{kind}: {names[0]}}}` under data"
            raise Unusable("ambiguous columns", f"{' and '.join(names)} differ; {choice}")
        return cells.values[names[0]] if names else None

    def first(self, cells: Cells, kind: str) -> Any:
        """The cell of the user's name for a kind, or else the first filled one of a usual name."""
        if self.has_own(cells, kind):
            return cells.follow(self.own[kind])
        return next(filter(is_filled, map(cells.values.get, self.usual[kind])), None)

    def note_unread(self, cells: Cells, lacking: set[str]) -> None:
        """Record unread columns that seem to be of a kind that the conversation is `lacking`."""
        for path, value in _nested(cells):
            if (kind := _seems(path, value)) in lacking - self.ignored and len(self.unread) < 20:
                self.unread.setdefault(path, kind)

    def advice(self, cells: Cells) -> str:
        """Advice on setting data.columns, for an example in which no prompt was found."""
        names = (name if name.isprintable() else repr(name) for name in cells.values)
        found = f"found {', '.join(names)[:300] or 'none'}"
        if self.unmatched.keys() & {"messages", "prompt", "text"}:
            return f"{found}; {self.mismatch()}"
        guess: dict[str, str] = {}
        for path, value in _nested(cells):
            guess.setdefault(_seems(path, value), path)
        first = next((kind for kind in ("messages", "prompt") if kind in guess), None)
        if first is None:
            return f"{found}; name yours in data.columns, as in `columns: {{prompt: NAME}}`"
        kinds = (kind for kind in (first, "response", "system", "tools") if kind in guess)
        pairs = ", ".join(f"{k}: {guess[k]}" for k in kinds if guess[k] not in COLUMNS[k])
        return f"{found}; name yours in data.columns, perhaps `columns: {{{pairs}}}`"

    def mismatch(self) -> str:
        names = " and ".join(f"{kind}: {name}" for kind, name in self.unmatched.items())
        return f"data.columns has {names}, which matches nothing. Correct it, or leave it out"


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def _is_flag(value: Any) -> bool:
    return isinstance(value, dict | int) or bool(FLAG.fullmatch(str(value)[:20].strip()))


def _nested(cells: Cells) -> Iterator[tuple[str, Any]]:
    """The cells that were not read, and what they hold one level down."""
    for name, value in cells.values.items():
        if name not in cells.read and is_filled(value):
            value = maybe_unpacked(value)
            inner = Cells.of(value).values if isinstance(value, dict) else {}
            paths = {f"{name}.{key}": one for key, one in inner.items() if is_filled(one)}
            if not any(path.startswith(f"{name}.") for path in cells.read):
                yield name, value
            yield from ((p, maybe_unpacked(one)) for p, one in paths.items() if p not in cells.read)


def _seems(path: str, value: Any) -> str:
    """The kind of a column, by its content or its name. Empty if nothing tells."""
    first = value[0] if isinstance(value, list) and value else value
    keys = set(map(plain_name, first)) if isinstance(first, dict) else set()
    if "function" in keys or ("name" in keys and keys & {"parameters", "input_schema"}):
        return "response" if "arguments" in keys or "id" in keys else "tools"
    if keys & {*TURN_KEYS["role"]}:
        role = plain_name(first.get("role") or first.get("from"))
        return "response" if role == "assistant" else "messages"
    if isinstance(value, str | list):
        name = path.rpartition(".")[2]
        if kind := next((kind for kind, hint in HINTS.items() if hint.search(name)), ""):
            return kind
    spoken = isinstance(value, list) and len(value) > 1 and " " in str(first) and not keys
    return "messages" if spoken or is_transcript(value) else ""
