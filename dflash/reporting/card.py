"""The model card that goes with an export, and the commands that serve it."""

import json
import shlex

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.reporting.decision import Decision
from dflash.reporting.templates import render
from dflash.serving import llamacpp, sglang, vllm
from dflash.serving.interface import Deployment
from dflash.system.files import write_text


def write_card(
    config: Config,
    spec: DrafterSpec,
    deployment: Deployment,
    gguf_note: str,
    decision: Decision | None = None,
) -> None:
    commands = serve_commands(deployment, has_gguf=not gguf_note)
    card = render(
        "card.md.jinja",
        config=config,
        variables=json.dumps(config.target.variables, ensure_ascii=False),
        spec=spec,
        deployment=deployment,
        commands=commands,
        gguf_note=gguf_note,
        decision=decision,
    )
    write_text(deployment.home / "drafter/README.md", card)


def serve_commands(deployment: Deployment, has_gguf: bool) -> dict[str, list[str]]:
    """By server, to be typed in the working folder."""
    commands = {
        "vLLM": [["vllm", *vllm.arguments(deployment)]],
        "SGLang": [["python", "-m", "sglang.launch_server", *sglang.arguments(deployment)]],
    }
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
