"""The model card that goes with an export."""

import json
import shlex

from dflash.drafter.spec import DrafterSpec
from dflash.experiment import Experiment
from dflash.reporting.templates import render
from dflash.target.files import is_local


def model_card(experiment: Experiment, spec: DrafterSpec) -> str:
    config, drafts = experiment.config, spec.block_size - 1
    vllm = {"method": "dflash", "model": str(experiment.drafter), "num_speculative_tokens": drafts}
    return render(
        "card.md.jinja",
        config=config,
        spec=spec,
        revision=None if is_local(config.target.model) else experiment.revision,
        target=shlex.quote(config.target.model),
        drafter=experiment.drafter,
        vllm=shlex.quote(json.dumps(vllm)),
    )
