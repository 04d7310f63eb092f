"""Stage export: write the drafter as vLLM, SGLang and llama.cpp read it, with a model card."""

import logging

from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.formats.gguf import save_gguf
from dflash.formats.weights import save_drafter
from dflash.planning.experiment import Experiment
from dflash.planning.records import ExportRecord, TrainRecord
from dflash.reporting.card import write_card
from dflash.serving.interface import Deployment
from dflash.sources import model_folder
from dflash.stage import run_stage
from dflash.system.files import remove_partials
from dflash.training import checkpoints

log = logging.getLogger("dflash")


def export(experiment: Experiment) -> ExportRecord:
    """Turn the last checkpoint into results/<name>/drafter/, and drafter.gguf beside it."""
    paths = experiment.paths
    steps, checkpoint = TrainRecord.read(paths).steps, checkpoints.latest(paths.folder("train"))
    config = experiment.with_steps(steps).config
    if checkpoint is None or checkpoint.progress["step"] != steps:
        paths.reopen("train")
        raise UserError(
            "The final checkpoint is missing or damaged. Run the same command again, and training "
            "goes on from the one before it."
        )
    for folder in (paths.drafter, paths.home):
        remove_partials(folder)
    spec = DrafterSpec(**checkpoint.progress["spec"])
    parameters = save_drafter(paths.drafter, spec, checkpoint.weights, experiment.dtype)
    target_folder = model_folder(config.target.model, experiment.revision)
    if note := save_gguf(paths.drafter_gguf, paths.drafter, target_folder, config.target):
        log.info("%s", note)
    deployment = Deployment.of(config, experiment.revision, spec, paths)
    write_card(config, spec, deployment, note)  # report writes it again, with what was measured
    paths.link_metrics()
    target = config.target.model_copy(update={"revision": experiment.revision})
    files = paths.sizes("drafter/config.json", "drafter/model.safetensors", "drafter.gguf")
    return ExportRecord(
        parameters=parameters, target=target, spec=spec, gguf_note=note, files=files
    )


if __name__ == "__main__":
    run_stage(ExportRecord, export)
