"""The model card that goes with an export, and the commands that serve it."""

import json
from shlex import quote

from dflash.experiment import Experiment
from dflash.reporting.templates import render
from dflash.specs.drafter import DrafterSpec
from dflash.specs.models import is_local


def model_card(experiment: Experiment, spec: DrafterSpec) -> str:
    config = experiment.config
    revision = None if is_local(config.target.model) else experiment.revision
    commands = serve_commands(experiment)
    return render("card.md.jinja", config=config, spec=spec, revision=revision, commands=commands)


def serve_commands(experiment: Experiment) -> dict[str, list[str]]:
    config, drafter = experiment.config, str(experiment.drafter)
    target, drafts = quote(config.target.model), config.drafter.block_size - 1
    trust = " --trust-remote-code" * config.target.trust_remote_code
    vllm = json.dumps({"method": "dflash", "model": drafter, "num_speculative_tokens": drafts})
    return {
        "vLLM": [f"vllm serve {target}{trust} --speculative-config {quote(vllm)}"],
        "SGLang": [
            f"python -m sglang.launch_server --model-path {target}{trust} "
            f"--speculative-algorithm DFLASH --speculative-draft-model-path {drafter}"
        ],
        "llama.cpp, with the target's files in TARGET and its GGUF in target.gguf": [
            f"python convert_hf_to_gguf.py {drafter} --target-model-dir TARGET "
            "--outfile drafter.gguf",
            "llama-server -m target.gguf -md drafter.gguf --spec-type draft-dflash "
            f"--spec-draft-n-max {drafts}",
        ],
    }
