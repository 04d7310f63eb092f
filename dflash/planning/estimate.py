"""The disk space that hidden states and checkpoints will need."""

import shutil

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec, choose_taps, state_bytes
from dflash.planning.paths import RESULTS, Paths
from dflash.planning.records import PrepareRecord
from dflash.system.files import folder_bytes
from dflash.target.spec import TargetShape

USABLE_DISK = 0.95  # text, logs and compiled kernels need the rest


def bytes_per_token(config: Config, dtype: str, target: TargetShape) -> int:
    taps = choose_taps(config.drafter, target.layers)
    itemsize = 2 if dtype == "bfloat16" else 4
    return state_bytes(len(taps), target.hidden_size, itemsize, config.capture.fp8)


def checkpoint_bytes(config: Config, spec: DrafterSpec, paths: Paths) -> int:
    """The most bytes that training and the export have yet to write."""
    if paths.record("train").exists():
        return 0
    # Those that are kept, one being written and that from before the decay have fp32 moments.
    # The best has none, and nor have the export and its GGUF.
    each = 12 * (config.train.keep_checkpoints + 2) + 3 * 4
    return max(0, each * spec.parameters - folder_bytes(paths.folder("train")))


def free_disk() -> int:
    return shutil.disk_usage(RESULTS).free


def fits_disk(needed: float, free: float) -> bool:
    return needed <= USABLE_DISK * max(0, free)


def lack_of_space(needed: float, reserved: float) -> str | None:
    """An error message if `needed` bytes of hidden states do not fit beside those `reserved`."""
    if fits_disk(needed, free := max(0, free_disk() - reserved)):
        return None
    return (
        f"The hidden states need {needed / 2**30:,.1f} GiB, and the disk has {free / 2**30:,.1f} "
        "GiB free beside the checkpoints. Free some space, or set `topology: {mode: streaming}`, "
        "which stores none."
    )


def foreseen_lack_of_space(
    config: Config,
    paths: Paths,
    token_bytes: int,
    reserved: int,
    prepared: PrepareRecord | None = None,
) -> str | None:
    """An error message if a low estimate of the hidden states does not fit the disk.

    It is for use before the replies are written, and only where streaming is no way round.
    """
    data = config.data
    if config.topology.mode != "cached" or paths.folder("capture").exists():
        return None
    tokens, replies = 0, data.own_prompts
    if prepared:
        # Of a long prompt, only a window is stored.
        tokens = min(prepared.tokens, prepared.documents * config.window or prepared.tokens)
        replies += prepared.documents if data.replies == "generate" else 0
    tokens += replies * min(data.usual_new_tokens, data.longest) // 4
    return lack_of_space(tokens * token_bytes, reserved)
