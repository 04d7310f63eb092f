"""vLLM at the 8B shape, with random weights and a set acceptance. The steps' cost is real."""

from collections.abc import Sequence
from pathlib import Path

import runs
import shapes

from dflash.config import DrafterConfig, EngineConfig
from dflash.engines.deployment import Deployment
from dflash.engines.vllm import Vllm
from dflash.engines.vllm_options import DRAFTING, Options
from dflash.formats.config import serving_config
from dflash.system.files import write_json


class SyntheticVllm(Vllm):
    def __init__(self, settings: EngineConfig, folder: Path, rates: Sequence[float] = ()) -> None:
        """`rates` are the shares of verify steps that accept each slot."""
        super().__init__("vllm", settings, 1, folder)
        self.rates = list(rates)

    def options(self, deployment: Deployment) -> tuple[Options, list[str]]:
        options, rest = super().options(deployment)
        if deployment.draft_length:
            options[DRAFTING] |= {
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_rates": self.rates[: deployment.draft_length],
            }
        return options | {"load-format": "dummy"}, rest


def deployed(drafter: DrafterConfig, home: Path, context: int, load: int) -> Deployment:
    """Write the configs of the target and of this drafter, and give them with whole blocks."""
    shapes.write("8b", home / "target")
    spec = runs.spec_at_8b(drafter)
    (home / "drafter").mkdir(exist_ok=True)
    write_json(home / "drafter/config.json", serving_config(spec))
    files = str(home / "target"), None, False, home, home
    return Deployment(*files, spec.block_size - 1, context, load, spec.kind.method)
