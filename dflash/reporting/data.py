"""data.json, and the warnings about the data. Both come before training is paid for."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from dflash.config import Config
from dflash.errors import UserError
from dflash.planning.paths import Paths
from dflash.planning.records import GenerateRecord, PrepareRecord
from dflash.system.files import write_json
from dflash.tokens.preparation import COPY
from dflash.tokens.spans import UNTHOUGHT

DUPLICATED = 0.2  # of the conversations
LEAST_AGREEMENT = 0.75
SURE_AGREEMENT = 0.9  # below it, a related model's text looks like the target's own sampled text
OF_GENERATE = {
    "tokens",
    "lengths",
    "cut_off_fraction",
    "unenforced_schemas",
    "repeated_own_prompts",
}
HOLDS = {"tools": "tools", "system": "a system prompt", "response": "a reply"}


def write_data(
    config: Config, paths: Paths, prepared: PrepareRecord, generated: GenerateRecord | None = None
) -> None:
    with suppress(UserError):  # the replies are not written yet
        generated = generated or GenerateRecord.read(paths)
    write_json(paths.home / "data.json", data_figures(config, prepared, generated))


def data_figures(
    config: Config, prepared: PrepareRecord, generated: GenerateRecord | None
) -> dict[str, Any]:
    """The figures of the text that is trained on, as far as they are known."""
    data, train, given = config.data, config.train, prepared.rows_kept - prepared.joined
    figures = prepared.model_dump(exclude={"reading"}) | {"conversations": given}
    if generated:
        own_prompts = data.own_prompts if generated.own_prompts is None else generated.own_prompts
        figures |= generated.model_dump(include=OF_GENERATE)
        figures |= {
            "left_out": prepared.left_out | generated.left_out,  # which counts those again
            "documents": generated.conversations,
            "conversations": given + own_prompts,
        }
    tokens = figures["tokens"]
    if not generated:  # as if every reply to be written took all its room
        replies = data.own_prompts + prepared.documents * (data.replies == "generate")
        tokens += replies * min(data.usual_new_tokens, data.longest)
    seen = train.steps * train.rows_per_step * train.row_tokens
    return figures | {"passes": train.epochs or (seen / tokens if tokens else None)}


def counted(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in counts.items())


def unread_advice(unread: dict[str, str]) -> str:
    seems = "; ".join(f"{name} seems to hold {HOLDS[kind]}" for name, kind in unread.items())
    name, kind = next(iter(unread.items()))
    return (
        f"{seems}. If so, name it under data, as in `columns: {{{kind}: {name}}}`. If not, "
        f"`columns: {{{kind}: none}}` says so."
    )


def prepare_warnings(prepared: PrepareRecord) -> Iterator[tuple[str, str]]:
    if unread := prepared.unread_columns:  # prepare now stops, but a stored record may have some
        yield "Columns were not read", unread_advice(unread)
    if count := prepared.left_out.get(UNTHOUGHT):
        yield (
            "Reasoning was left out",
            f"{count:,} replies have reasoning, and the target writes none after their prompts. "
            "If it is served with thinking, set `target: {thinking: true}`.",
        )
    copies = (prepared.duplicates or 0) - prepared.dropped.get(COPY, 0)
    if copies > DUPLICATED * prepared.rows_kept:
        yield (
            "Many duplicates",
            f"{copies:,} of {prepared.rows_kept:,} conversations repeat an earlier one. "
            "data.max_copies limits that.",
        )


def generate_warnings(generated: GenerateRecord | None) -> Iterator[tuple[str, str]]:
    if not generated:
        return
    repeated, own = generated.repeated_own_prompts or 0, generated.own_prompts or 0
    if repeated > DUPLICATED * own:
        yield (
            "The target repeats its prompts",
            f"{repeated:,} of the {own:,} prompts that it wrote repeat an earlier one, and teach "
            "little. Set `data: {openers: [bundled]}`, or give your own prompts in data.sources.",
        )
    if generated.unenforced_schemas:
        yield (
            "Schemas were not enforced",
            f"{generated.unenforced_schemas:,} requests have a schema or a forced tool, and were "
            "not answered under it. The built-in engine enforces none, and a server may refuse "
            "some. Set `target: {engine: vllm}` or server.url, and add `-R generate`.",
        )


def check_agreement(agreement: float, config: Config) -> None:
    """Refuse a server whose replies are too seldom the target's own first choices.

    Such a server runs another model.
    """
    if config.server.url and config.data.replies == "generate" and agreement < LEAST_AGREEMENT:
        raise UserError(
            f"The target would have chosen only {agreement:.0%} of the tokens that the server "
            "wrote, so that runs another model. Correct server.url or server.model, or serve the "
            "target there and add `-R generate`."
        )


def agreement_warnings(agreement: float | None) -> Iterator[tuple[str, str]]:
    if agreement is None or agreement >= SURE_AGREEMENT:
        return
    if agreement < LEAST_AGREEMENT:
        heading = "Not the target's text"
        cause = "Another model wrote them, or this one under another template or other sampling"
    else:
        heading = "Perhaps not the target's text"
        cause = "That is usual if the data hides how they were sampled. If not, another wrote them"
    yield (
        heading,
        f"The target would have chosen only {agreement:.0%} of the replies' tokens. {cause}. "
        "A drafter learns to draft what it is shown, so have this target write them: set "
        "`data: {replies: generate}`, and check the model behind any server.url.",
    )
