"""Asking an installed vLLM whether it can tap a target, from the target's config alone.

A server finds that out only after it has loaded the weights.
"""

import re
import shutil
from pathlib import Path

from dflash.engines import install
from dflash.engines.engine import Program
from dflash.engines.process import run
from dflash.planning.hashes import short_hash
from dflash.system.files import write_text

QUESTION = """
import sys
from vllm.config import ModelConfig
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import supports_eagle3

for impl in "auto", "transformers":
    try:
        given = {"model": sys.argv[1], "trust_remote_code": bool(sys.argv[2]), "model_impl": impl}
        config = ModelConfig(**given, skip_tokenizer_init=True)
        taps = supports_eagle3(ModelRegistry.resolve_model_cls(config.architectures, config)[0])
    except Exception as error:
        print(error)
        continue
    print("Answer:", impl * taps)
    if taps:
        break
"""


def tapping_impl(program: Program, folder: Path, trusted: bool, log_file: Path) -> str | None:
    """The `--model-impl` with which vLLM taps the target, or "" if it has none.

    None if it cannot say, as where its Python is in a container. An answer is kept.
    """
    found = shutil.which(program.command[0]) if len(program.command) == 1 else None
    if not (found and (python := Path(found).resolve().with_name("python")).exists()):
        return None
    asked = short_hash(
        QUESTION, str(python), program.version, (folder / "config.json").read_text("utf-8")
    )
    if not (kept := install.home("vllm-taps") / asked).exists():
        command = [str(python), "-c", QUESTION, str(folder), "trusted" * trusted]
        said = run("Asking vLLM about the target", command, log_file, "", program.env)
        if not (answers := re.findall(r"(?m)^Answer: ?(\w*)$", said)):
            return None
        write_text(kept, answers[-1])
    return kept.read_text()
