"""The workflow's stages, in the order in which they run.

Each is a Snakemake rule, and the module of its name.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Stage:
    needs: tuple[str, ...] = ()  # the stages that must have run, while this one has work to do
    cached: bool = True  # under its key in results/cache/, and not under the experiment's name
    costly: bool = False  # its key holds no code, and its finished work is never done again
    lends: bool = False  # its work to a run with another key: see planning/origins.py
    passes_on: bool = False  # `-R` on it also redoes the later stages of this kind
    holds_text: bool = False  # the user's: see planning/privacy.py
    # In a sweep: once for all experiments, side by side in lanes, or with the machine to itself.
    in_sweep: Literal["shared", "lane", "alone"] = "shared"
    # The sections of `Experiment.inputs` that it loads as it starts, and that it reads throughout.
    loads: tuple[str, ...] = ("target",)
    reads: tuple[str, ...] = ()


BOTH = ("target", "drafter")
STAGES = {
    "validate": Stage(reads=("adapter",)),
    "warmup": Stage(("validate",), loads=BOTH),
    "prepare": Stage(("validate",), costly=True, passes_on=True, holds_text=True),
    "generate": Stage(
        ("validate", "warmup", "prepare"), costly=True, lends=True, passes_on=True, holds_text=True
    ),
    "capture": Stage(
        ("validate", "warmup", "generate"), costly=True, lends=True, passes_on=True, holds_text=True
    ),
    "train": Stage(
        ("validate", "warmup", "prepare", "generate", "capture"),
        costly=True,
        lends=True,
        passes_on=True,
        in_sweep="lane",
        loads=BOTH,
    ),
    "export": Stage(("validate",), cached=False, in_sweep="lane"),
    "evaluate": Stage(
        ("validate", "prepare", "export"),
        passes_on=True,
        holds_text=True,
        in_sweep="lane",
        loads=BOTH,
    ),
    "bench": Stage(("validate",), passes_on=True, holds_text=True, in_sweep="alone"),
    "report": Stage(cached=False, in_sweep="alone", loads=()),
}


def stages_with(field: str, value: object = True) -> list[str]:
    """The names, in order, of the stages whose `Stage` has `value` in `field`."""
    return [name for name, stage in STAGES.items() if getattr(stage, field) == value]
