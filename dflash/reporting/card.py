"""The model card that goes with an export, and the commands that serve it.

A card may be published. So it names no path outside the working folder, no server, and none of the
user's files.
"""

import itertools
import json
import logging
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash.catalog.engines import ENGINES, LLAMA_CPP, engines_with
from dflash.config import Config, ExportConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.lookup import engine_class
from dflash.planning.hashes import short_hash
from dflash.planning.paths import TEMPLATE_FILE
from dflash.planning.records import (
    EvaluateRecord,
    ExportRecord,
    GenerateRecord,
    Start,
)
from dflash.reporting.templates import render
from dflash.reporting.verdict import Decision
from dflash.sources import HELD_OUT, bundled_names, is_local, public_name
from dflash.system.files import user_path, write_text

log = logging.getLogger(__name__)

LOCAL_TARGET = "$TARGET"


def write_card(
    folder: Path,
    config: Config,
    deployment: Deployment,
    export: ExportRecord,
    start: Start | None = None,
    scores: EvaluateRecord | None = None,
    decision: Decision | None = None,
    corpus: GenerateRecord | None = None,
) -> None:
    assert export.spec
    if config.engines.named(LLAMA_CPP).model:
        deployment = replace(deployment, target_gguf=Path("target.gguf"))
    if not deployment.revision:
        deployment = replace(deployment, model=LOCAL_TARGET)
    commands = {
        server: [line.replace(shlex.quote(LOCAL_TARGET), f'"{LOCAL_TARGET}"') for line in lines]
        for server, lines in serve_commands(deployment, export.spec, not export.gguf_note).items()
    }
    datasets = scores.datasets if scores else {}
    card = render(
        "card.md.jinja",
        config=config,
        kind=export.spec.kind.title,
        target=public_name(config.target.model),
        adapter=config.target.adapter and public_name(config.target.adapter),
        template=TEMPLATE_FILE if deployment.has_template else "",
        variables=json.dumps(config.target.variables, ensure_ascii=False),
        export=export,
        start=start,
        deployment=deployment,
        commands=commands,
        notes=serving_notes(deployment, export),
        corpus=corpus,
        datasets={shown: datasets[name] for name, shown in public_names(datasets, config).items()},
        decision=decision,
    )
    keep_edited_card(folder)
    write_text(folder / "README.md", card + _seal(card))


def keep_edited_card(folder: Path) -> None:
    """Copy a model card that was edited to beside the export, before the card is written again."""
    if (path := folder / "README.md").exists():
        text = path.read_text("utf-8", "replace")
        if text and not text.endswith(_seal(text[: -len(_seal(""))])):
            shutil.copy2(path, copy := folder.with_name(f"README.{short_hash(text)}.md"))
            log.warning("%s may have been edited. It is kept as %s.", path, copy)


def _seal(card: str) -> str:
    """The card's last line: a hash that Markdown does not show, by which an edit is noticed."""
    return f"\n[//]: # ({short_hash(card)})\n"


def public_names(datasets: Iterable[str], config: Config) -> dict[str, str]:
    """Names with the user's data sets numbered, since a file's name may be a customer's."""
    public, numbers = {HELD_OUT, *bundled_names(config.evaluate.sources)}, itertools.count(1)
    return {name: name if name in public else f"own set {next(numbers)}" for name in datasets}


def find_licence(config: Config, revision: str) -> str:
    """The drafter's licence: export.license, or that in the target's card. Empty if unreadable."""
    if config.export.license != "auto":
        return config.export.license
    from huggingface_hub import hf_hub_download, metadata_load

    model = config.target.model
    with suppress(Exception):  # the hub client and YAML have errors of many kinds
        local = user_path(model) / "README.md"
        card = local if is_local(model) else hf_hub_download(model, local.name, revision=revision)
        return ExportConfig(license=(metadata_load(card) or {})["license"]).license
    return ""


def serving_notes(deployment: Deployment, export: ExportRecord) -> list[str]:
    """The reasons for which a server has no command."""
    reasons = (engine_class(name).unsupported_reason(deployment) for name in engines_with("serves"))
    return list(filter(None, [*reasons, export.gguf_note]))


def serve_commands(
    deployment: Deployment, spec: DrafterSpec, has_gguf: bool
) -> dict[str, list[str]]:
    """The commands that serve the drafter from the working folder, by server and least version."""
    commands = {}
    for name, least in spec.kind.least_versions.items():
        engine, kind = engine_class(name), ENGINES[name]
        if not engine.unsupported_reason(deployment) and (has_gguf or not kind.reads_gguf):
            heading = ", ".join(
                filter(None, [kind.title, engine.version_needed(least, deployment)])
            )
            commands[heading] = list(map(shlex.join, engine.commands(deployment)))
    return commands
