"""Stage export: write the drafter as vLLM, SGLang and llama.cpp read it, with a model card."""

from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.formats.weights import save_drafter
from dflash.planning.experiment import Experiment
from dflash.planning.records import ExportRecord, TrainRecord
from dflash.reporting.templates import model_card
from dflash.stage import run_stage
from dflash.system.files import remove_partials, write_text
from dflash.training import checkpoints


def export(experiment: Experiment) -> ExportRecord:
    """Turn the last checkpoint into results/<name>/drafter/."""
    config, paths = experiment.config, experiment.paths
    steps, checkpoint = TrainRecord.read(paths).steps, checkpoints.latest(paths.folder("train"))
    if checkpoint is None or checkpoint.progress["step"] != steps:
        paths.reopen("train")
        raise UserError(
            "The final checkpoint is missing or damaged. Run the same command again, and training "
            "goes on from the one before it."
        )
    remove_partials(paths.drafter)
    spec = DrafterSpec(**checkpoint.progress["spec"])
    parameters = save_drafter(paths.drafter, spec, checkpoint.weights, experiment.dtype)
    card = model_card(config, spec, experiment.revision, paths.drafter)
    write_text(paths.drafter / "README.md", card)
    paths.link_metrics()
    target = config.target.model_copy(update={"revision": experiment.revision})
    return ExportRecord(parameters=parameters, target=target)


if __name__ == "__main__":
    run_stage(ExportRecord, export)
