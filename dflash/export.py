"""Stage export: write the drafter as vLLM, SGLang and llama.cpp read it, with a model card.

A server may be reading results/<name>/drafter/. So the new one is written beside it, and takes its
place whole.
"""

import filecmp
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from dflash.corpus.ledger import note_export
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.errors import Damaged, UserError
from dflash.formats.gguf import save_gguf
from dflash.formats.provenance import Provenance, fingerprint
from dflash.formats.weights import save_drafter
from dflash.planning.experiment import Experiment
from dflash.planning.paths import BEST, TEMPLATE_FILE, Paths
from dflash.planning.records import ExportRecord, TrainRecord
from dflash.reporting.card import find_licence, keep_edited_card, write_card
from dflash.sources import model_folder
from dflash.stage import run_stage
from dflash.system.files import remove_partials, write_text
from dflash.target.spec import context_length, read_config
from dflash.tokens.template import Template
from dflash.training import checkpoints

log = logging.getLogger("dflash")


def export(experiment: Experiment) -> ExportRecord:
    """Turn the last checkpoint, or a clearly better one, into drafter/ and drafter.gguf."""
    paths, trained = experiment.paths, TrainRecord.read(experiment.paths)
    config, checkpoint = (
        experiment.changed(train={"steps": trained.steps}).config,
        _choose(paths, trained.steps),
    )
    merged = paths.merged_target if config.target.adapter else None
    target_folder = merged or model_folder(config.target.model, experiment.revision)
    staged, spec = paths.home / "drafter.next", DrafterSpec(**checkpoint.progress["spec"])
    if not spec.rope_scaling:  # some servers stop drafting where a drafter's positions end
        target = read_config(target_folder, config.target.trust_remote_code)
        context = context_length(target.get_text_config())
        spec = replace(spec, max_positions=max(spec.max_positions, context))
    shutil.rmtree(staged, ignore_errors=True)
    for folder in (paths.drafter, paths.home):
        remove_partials(folder)

    record = ExportRecord(
        parameters=save_drafter(staged, spec, checkpoint.weights, experiment.dtype),
        target=config.target.model_copy(update={"revision": experiment.revision}),
        merged_target=str(merged or ""),
        target_fingerprint=fingerprint(target_folder),
        licence=find_licence(config, experiment.revision),
        spec=spec,
        step=checkpoint.progress["step"],
        gguf_note=save_gguf(staged / "drafter.gguf", staged, target_folder, config.target),
    )
    if record.gguf_note:
        log.info("%s", record.gguf_note)
    # Report writes these two again, with what was measured.
    Provenance(
        target_fingerprint=trained.trained_for(record.target_fingerprint),
        trained_context=trained.trained_context(spec.reach, config.data.longest),
    ).write(staged)
    checked = trained.upstream.validate
    deployment = Deployment.of(
        config, experiment.revision, spec, paths, checked.target, checked.engines.tensor_parallel
    )
    if deployment.has_template:
        write_text(staged / TEMPLATE_FILE, Template.load(target_folder, config.target).chosen)
    write_card(staged, config, deployment, record, trained.start)
    note_export(experiment, staged)
    if moved := _put_in_place(staged, experiment):
        record.moved_to = moved.name
    paths.link_metrics()
    record.files = paths.sizes(
        "drafter/config.json",
        "drafter/provenance.json",
        "drafter/model.safetensors",
        "drafter.gguf",
        *[f"drafter/{TEMPLATE_FILE}"] * deployment.has_template,
    )
    return record


def _choose(paths: Paths, steps: int) -> checkpoints.Checkpoint:
    """Load the checkpoint to export: the best validated one if it is there, or else the last.

    Training leaves the best one only if the last is clearly worse.
    """
    if (path := paths.folder("train") / BEST).exists():
        try:
            best = checkpoints.load(path)
            log.info(
                "Exporting step %d, which validated better than the last.", best.progress["step"]
            )
            return best
        except Damaged as error:
            log.warning("%s Exporting the last step instead.", error)
    checkpoint = checkpoints.latest(paths.folder("train"))
    if checkpoint is None or checkpoint.progress["step"] != steps:
        paths.reopen("train")
        raise UserError(
            "The final checkpoint is missing or damaged. Run the same command again, and training "
            "goes on from the one before it."
        )
    return checkpoint


def _put_in_place(staged: Path, experiment: Experiment) -> Path | None:
    """Move the staged export into place, and return where the drafter it replaces has gone.

    Files that the user has added stay in both.
    """
    paths, moved = experiment.paths, None
    current, gguf = paths.drafter, staged / "drafter.gguf"
    if _holds_other_weights(current, staged):
        ours = {TEMPLATE_FILE, *(path.name for path in staged.iterdir())}
        shutil.copytree(
            *(current, staged, True),
            ignore=lambda folder, _: ours if Path(folder) == current else (),
            dirs_exist_ok=True,
        )
        current.rename(moved := _free_folder(experiment))
        staged.rename(current)
        gguf = current / gguf.name
        if paths.drafter_gguf.exists():
            paths.drafter_gguf.rename(moved / gguf.name)
        log.warning("%s has been replaced. The one before is in %s.", current, moved)
    paths.quantized_gguf.unlink(missing_ok=True)  # bench writes it from this export
    if gguf.exists():
        gguf.replace(paths.drafter_gguf)
    else:
        paths.drafter_gguf.unlink(missing_ok=True)
    if not moved:
        current.mkdir(exist_ok=True)
        keep_edited_card(current)
        for path in staged.iterdir():
            path.replace(current / path.name)
        staged.rmdir()
    return moved


def _free_folder(experiment: Experiment) -> Path:
    """Free a folder for the export that is being replaced, and return its path.

    It is drafter.previous/, whose drafter moves to a numbered folder. If this run started from that
    drafter, it stays, and the numbered folder is returned.
    """
    paths, previous = experiment.paths, experiment.paths.previous_drafter
    last = max((int(re.sub(r"\D", "", p.name) or 0) for p in paths.earlier_drafters), default=0)
    numbered = paths.home / f"drafter.earlier-{last + 1}"
    if experiment.init_folder and experiment.init_folder.resolve() == previous.resolve():
        return numbered
    if previous.exists():
        previous.rename(numbered)
    return previous


def _holds_other_weights(current: Path, staged: Path) -> bool:
    old, new = current / "model.safetensors", staged / "model.safetensors"
    with suppress(OSError, SafetensorError), safe_open(old, "np"):
        return not filecmp.cmp(old, new, shallow=False)
    return False


if __name__ == "__main__":
    run_stage(ExportRecord, export)
