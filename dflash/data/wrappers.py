"""Finding a request inside what tracers, gateways and chat apps wrap around it."""

from typing import Any

from dflash.data.columns import COLUMNS, Cells
from dflash.data.messages import are_turns
from dflash.data.values import MAX_TURNS, Unusable, maybe_unpacked

ARGUMENTS = {"args", "kwargs"}  # of a traced function
PARENTS = ("parentid", "parent_id", "parent")
CURRENT = ("currentid", "current_id", "current_node")


def as_object(cell: Any) -> dict[str, Any]:
    """A cell's fields by their normalized names, if it holds an object or the JSON of one."""
    value = maybe_unpacked(cell)
    return Cells.of(value).values if isinstance(value, dict) else {}


def inner_request(cell: Any, depth: int = 0) -> dict[str, Any]:
    """The fields of the request that a cell holds, up to `depth` objects further in. Else empty.

    A request is an object with turns as its messages, a tree of turns, or a call with turns among
    its arguments.
    """
    fields = as_object(cell)
    if fields and fields.keys() <= ARGUMENTS:
        return _among_arguments(fields)
    if any(_has_turns(fields.get(name)) for name in COLUMNS["messages"]):
        return fields
    if branch := current_branch(fields):
        return {"messages": branch}
    inner = (inner_request(value, depth - 1) for value in fields.values() if depth)
    return next(filter(None, inner), {})


def current_branch(fields: dict[str, Any]) -> list[Any]:
    """The turns of a tree of messages by id, from its root to the current one. Else empty."""
    current = next((fields[name] for name in CURRENT if fields.get(name)), None)
    trees = (tree for tree in map(maybe_unpacked, fields.values()) if isinstance(tree, dict))
    tree = next((tree for tree in trees if isinstance(current, str) and current in tree), {})
    branch: list[Any] = []
    while isinstance(current, str) and (node := as_object(tree.get(current))):
        if len(branch) > MAX_TURNS:
            raise Unusable("too many turns", f"over {MAX_TURNS:,}, or its tree has a cycle")
        branch.append(node.get("message", node))
        current = next((node[name] for name in PARENTS if name in node), None)
    return [turn for turn in reversed(branch) if turn]


def _among_arguments(call: dict[str, Any]) -> dict[str, Any]:
    named, listed = as_object(call.get("kwargs")), maybe_unpacked(call.get("args"))
    for argument in [*named.values(), *(listed if isinstance(listed, list) else [])]:
        if request := {"messages": argument} if _has_turns(argument) else inner_request(argument):
            return {key: one for key, one in named.items() if one is not argument} | request
    raise Unusable(
        "a traced function has no messages",
        "export the model's own calls, or name the prompt, as in `columns: {prompt: input.args.0}`",
    )


def _has_turns(cell: Any) -> bool:
    return bool(turns := maybe_unpacked(cell)) and are_turns(turns)
