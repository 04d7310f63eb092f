"""From a row of a data file to a list of messages."""

from typing import Any

from dflash.errors import UserError

Message = dict[str, str]

ROLES = ("system", "user", "assistant")
PROMPT_COLUMNS = {"question": "answer", "prompt": "response"}  # and the column of the reply
COLUMNS = ("messages", "turns", *PROMPT_COLUMNS)


class Unusable(UserError):
    """A row that cannot be used. Such rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


def to_messages(row: Any) -> list[Message]:
    """The row as turns of text, with at least one from the user."""
    if not isinstance(row, dict):
        raise Unusable("not a JSON object")
    messages = [_message(turn) for turn in _turns(row)]
    first_user = next((i for i, turn in enumerate(messages) if turn["role"] == "user"), None)
    if first_user is None or not messages[first_user]["content"].strip():
        raise Unusable("empty")
    # A greeting before the user has spoken is not a reply, and many templates refuse it.
    opening = [turn for turn in messages[:first_user] if turn["role"] == "system"]
    return opening + messages[first_user:]


def _turns(row: dict[str, Any]) -> list[Any]:
    if row.get("tools"):
        raise Unusable("uses tools")
    system = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    if isinstance(row.get("messages"), list):
        return system + row["messages"]
    if isinstance(row.get("turns"), list):  # later questions follow replies that are not given
        return system + _as_turns("user", next(iter(row["turns"]), None))
    for prompt, reply in PROMPT_COLUMNS.items():
        if prompt in row:
            replies = _as_turns("assistant", row[reply]) if reply in row else []
            return system + _as_turns("user", row[prompt]) + replies
    found = ", ".join(row) or "none"
    raise Unusable("no known column", f"found {found}; wanted one of {', '.join(COLUMNS)}")


def _as_turns(role: str, cell: Any) -> list[Any]:
    """A column holds either one turn's content, or a list of messages."""
    listed = isinstance(cell, list) and all(
        isinstance(turn, dict) and "role" in turn for turn in cell
    )
    return cell if listed else [{"role": role, "content": cell}]


def _message(turn: Any) -> Message:
    role = turn.get("role") if isinstance(turn, dict) else None
    if role == "tool" or (role and turn.get("tool_calls")):
        raise Unusable("uses tools")
    if role not in ROLES:
        raise Unusable("unknown role", repr(role))
    message = {"role": role, "content": _text(turn.get("content"))}
    if turn.get("reasoning_content"):
        message["reasoning_content"] = _text(turn["reasoning_content"])
    return message


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise Unusable("image or other media")
        return "".join(_text(part.get("text")) for part in content)
    if content is not None and not isinstance(content, str):
        raise Unusable("content is not text", type(content).__name__)
    try:
        return (content or "").encode().decode()
    except UnicodeEncodeError:
        raise Unusable("broken Unicode") from None
