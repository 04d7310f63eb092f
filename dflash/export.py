"""Stage export: write the drafter as vLLM, SGLang and llama.cpp read it, with a model card."""

from typing import Any

from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.formats.weights import save_drafter
from dflash.planning.experiment import Experiment
from dflash.reporting.templates import model_card
from dflash.stage import run_stage
from dflash.system.files import remove_partials, write_text
from dflash.training import checkpoints


def export(experiment: Experiment) -> dict[str, Any]:
    """Turn the last checkpoint into results/<name>/drafter/."""
    steps = experiment.record("train")["steps"]
    checkpoint = checkpoints.latest(experiment.folder("train"))
    if checkpoint is None or checkpoint.progress["step"] != steps:
        experiment.reopen("train")
        raise UserError(
            "The final checkpoint is missing or damaged. Run the same command again, and training "
            "goes on from the one before it."
        )
    remove_partials(experiment.drafter)
    spec = DrafterSpec(**checkpoint.progress["spec"])
    parameters = save_drafter(experiment.drafter, spec, checkpoint.weights, experiment.dtype)
    write_text(experiment.drafter / "README.md", model_card(experiment, spec))
    experiment.link_metrics()
    return {
        "parameters": parameters,
        # For `dflash-workflow generate`, whatever becomes of the config.
        "target": experiment.config.target.model_dump() | {"revision": experiment.revision},
    }


if __name__ == "__main__":
    run_stage("export", export)
