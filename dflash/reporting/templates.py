"""The Jinja templates beside this file, and the model card. In HTML, every value is escaped."""

import json
from pathlib import Path
from shlex import quote
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.sources import is_local
from dflash.system.files import size_text


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return "n/a" if value is None else f"{value:,.{digits}f}{unit}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def span(interval: list[float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else ""


def render(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("dflash", "reporting"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": number, "duration": duration, "span": span, "size": size_text}
    return environment.get_template(name).render(values)


def model_card(config: Config, spec: DrafterSpec, revision: str, drafter: Path) -> str:
    commit = None if is_local(config.target.model) else revision
    commands = serve_commands(config, drafter)
    return render("card.md.jinja", config=config, spec=spec, revision=commit, commands=commands)


def serve_commands(config: Config, folder: Path) -> dict[str, list[str]]:
    drafter = str(folder)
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
