"""The model card that goes with an export, and the commands that serve it.

A card may be published. So it names no path outside the working folder, no server, and none of the
user's files.
"""

import itertools
import json
import logging
import shlex
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash.config import Config, ExportConfig
from dflash.drafter.spec import TITLES
from dflash.engines import llamacpp, sglang, vllm
from dflash.engines.deployment import Deployment
from dflash.planning.hashes import short_hash
from dflash.planning.paths import TEMPLATE_FILE
from dflash.planning.records import (
    DatasetScores,
    EvaluateRecord,
    ExportRecord,
    GenerateRecord,
    Start,
)
from dflash.reporting.decision import Decision
from dflash.reporting.templates import render
from dflash.sources import BUNDLED, HELD_OUT, is_local, public_name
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
    if config.engines.llama_cpp.model:
        deployment = replace(deployment, target_gguf=Path("target.gguf"))
    if not deployment.revision:
        deployment = replace(deployment, model=LOCAL_TARGET)
    commands = {
        server: [line.replace(shlex.quote(LOCAL_TARGET), f'"{LOCAL_TARGET}"') for line in lines]
        for server, lines in serve_commands(deployment, has_gguf=not export.gguf_note).items()
    }
    card = render(
        "card.md.jinja",
        config=config,
        kind=TITLES[export.spec.architecture],
        target=public_name(config.target.model),
        adapter=config.target.adapter and public_name(config.target.adapter),
        template=TEMPLATE_FILE if deployment.has_template else "",
        variables=json.dumps(config.target.variables, ensure_ascii=False),
        export=export,
        start=start,
        deployment=deployment,
        commands=commands,
        least=least_versions(export.spec.architecture, deployment, config),
        notes=missing_servers(deployment, export),
        corpus=corpus,
        datasets=_anonymous(scores.datasets, config) if scores else {},
        decision=decision,
    )
    keep_edited_card(folder)
    write_text(folder / "README.md", card + _seal(card))


def keep_edited_card(folder: Path) -> None:
    """Before a card is written again: copy it beside the export, unless it is as we wrote it."""
    if (path := folder / "README.md").exists():
        text = path.read_text("utf-8", "replace")
        if text and not text.endswith(_seal(text[: -len(_seal(""))])):
            shutil.copy2(path, copy := folder.with_name(f"README.{short_hash(text)}.md"))
            log.warning("%s may have been edited. It is kept as %s.", path, copy)


def _seal(card: str) -> str:
    """A last line, which Markdown does not show, by which an edit is noticed."""
    return f"\n[//]: # ({short_hash(card)})\n"


def _anonymous(datasets: dict[str, DatasetScores], config: Config) -> dict[str, DatasetScores]:
    """The user's sets are numbered, since a file's name may be a customer's."""
    bundled = BUNDLED.glob("*.jsonl") if "bundled" in config.evaluate.sources else []
    public, numbers = {HELD_OUT, *(path.stem for path in bundled)}, itertools.count(1)
    return {
        name if name in public else f"own set {next(numbers)}": scores
        for name, scores in datasets.items()
    }


def find_licence(config: Config, revision: str) -> str:
    """export.license, or that in the target's own card. Empty if it has none that can be read."""
    if config.export.license != "auto":
        return config.export.license
    from huggingface_hub import hf_hub_download, metadata_load

    model = config.target.model
    with suppress(Exception):  # the hub client and YAML have errors of many kinds
        local = user_path(model) / "README.md"
        card = local if is_local(model) else hf_hub_download(model, local.name, revision=revision)
        return ExportConfig(license=(metadata_load(card) or {})["license"]).license
    return ""


def missing_servers(deployment: Deployment, export: ExportRecord) -> list[str]:
    """Why a server has no command."""
    return list(filter(None, [sglang.unsupported_reason(deployment), export.gguf_note]))


def least_versions(architecture: str, deployment: Deployment, config: Config) -> dict[str, str]:
    """By server, to follow its name."""
    merged = deployment.model_type if config.target.adapter else ""
    return {
        "vLLM": f", {vllm.least_version(architecture, merged)} or later",
        "SGLang": f", {sglang.LEAST_FOR_DSPARK} or later" if architecture == "dspark" else "",
        "llama.cpp": f", built from commit {llamacpp.COMMIT} or later",
    }


def serve_commands(deployment: Deployment, has_gguf: bool) -> dict[str, list[str]]:
    """By server, to be typed in the working folder."""
    commands = {
        "vLLM": [["vllm", *vllm.arguments(deployment)]],
        "SGLang": [["python", "-m", "sglang.launch_server", *sglang.arguments(deployment)]],
    }
    if sglang.unsupported_reason(deployment):
        del commands["SGLang"]
    if has_gguf:
        steps, folder, gguf = [], deployment.model, deployment.target_gguf
        if deployment.revision and not gguf.exists():
            folder = "target"
            pinned = ["--revision", deployment.revision, "--local-dir", folder]
            steps.append(["hf", "download", deployment.model, *pinned])
        if not gguf.exists():
            script = "llama.cpp/convert_hf_to_gguf.py"
            steps.append(["python", script, folder, "--outtype", "bf16", "--outfile", str(gguf)])
        commands["llama.cpp"] = [*steps, ["llama-server", *llamacpp.arguments(deployment)]]
    return {server: list(map(shlex.join, steps)) for server, steps in commands.items()}
