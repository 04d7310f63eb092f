"""Which engine runs the target in each stage, and on how many GPUs."""

from dataclasses import dataclass

from dflash.catalog.engines import BUILTIN, ENGINES, VLLM
from dflash.config import Config
from dflash.target.spec import TargetShape

GIB = 2**30
REPAYS_START = 10**9  # parameters; a smaller target has written its text before vLLM has started
BUILTIN_SHARE = 0.9  # of a device, that the weights may take
LEAST_CACHE, AMPLE_CACHE = 4096, 32768  # tokens of vLLM's KV cache: to start at all, and for a load
VLLM_USABLE, VLLM_WORKSPACE = 0.92, 4 * GIB  # of a GPU: all that it takes, and its activations
USUAL_TOKENS = 512  # that a sequence holds in the cache, over its life
EXTRACTED_TOKENS = 98304  # whose states vLLM may hand over at one time; a longer document is alone
CACHE_IN_FLIGHT = 0.85  # of the KV cache; the rest keeps a conversation between its turns
FEWEST_SEQUENCES, MOST_SEQUENCES = 16, 512


@dataclass(frozen=True)
class Engines:
    """The engine that runs the target in each stage.

    No cache key holds these: work is reused, whichever engine did it.
    """

    generate: str = BUILTIN
    capture: str = BUILTIN
    evaluate: str = BUILTIN  # vLLM only for a target that ours cannot hold, or for images
    tensor_parallel: int = 1  # the GPUs of one vLLM
    weight_bytes: int = 0  # as vLLM holds them
    vllm_version: str = ""
    has_reference: bool = True  # transformers can hold the target, to check vLLM's states by
    images: bool = False  # the data has some, which vLLM is to read

    @property
    def on_vllm(self) -> list[str]:
        return [stage for stage, engine in vars(self).items() if engine == VLLM]

    def gpus_each(self, engine: str) -> int:
        return self.tensor_parallel if ENGINES[engine].splits else 1


@dataclass(frozen=True)
class MemoryFit:
    """How a target fits into the memory of a node's devices."""

    shape: TargetShape
    itemsize: int
    gpus: int
    device_bytes: int
    is_hopper: bool
    drafter_parameters: int = 0
    has_images: bool = False  # the data does, and the target reads them

    @property
    def weight_bytes(self) -> int:
        """The size of the target's weights as stored. Embedding and head are never quantized."""
        shape = self.shape
        tables = shape.vocab_size * shape.hidden_size * (2 - shape.tied_head)
        bits = shape.weight_bits or 8 * self.itemsize
        return tables * self.itemsize + (self.shape.parameters - tables) * bits // 8

    @property
    def unsupported_reason(self) -> str:
        """Why the built-in engine cannot hold the target. Empty if it can."""
        foreign = self.shape.foreign and f"The target has {self.shape.foreign}"
        return self.without_reference or foreign

    @property
    def without_reference(self) -> str:
        """Why transformers cannot hold the target either. Empty if it can."""
        if self.shape.is_packed:
            return f"The target is quantized ({self.shape.quantization})"
        if (size := self.shape.parameters * self.itemsize) > BUILTIN_SHARE * self.device_bytes:
            return (
                f"The target's weights take {size / GIB:,.1f} GiB, and a device here has "
                f"{self.device_bytes / GIB:,.1f}"
            )
        return ""

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """The tensor-parallel sizes that divide the target's heads and leave room for a cache."""
        return [
            size
            for size in range(1, max(self.gpus, 1) + 1)
            if self.shape.heads % size == 0
            and (self.shape.kv_heads % size == 0 or size % self.shape.kv_heads == 0)
            and self.cache_tokens(size) >= LEAST_CACHE
        ]

    @property
    def tensor_parallel(self) -> int:
        """The tensor-parallel size: the least that leaves an ample KV cache, or else the most."""
        sizes = self.tensor_parallel_sizes or [1]
        return next((size for size in sizes if self.cache_tokens(size) >= AMPLE_CACHE), sizes[-1])

    def cache_tokens(self, gpus: int) -> float:
        """The tokens of KV cache that vLLM has left beside target, drafter and activations."""
        usable = gpus * (VLLM_USABLE * self.device_bytes - VLLM_WORKSPACE)
        left = usable - self.weight_bytes - 2 * self.drafter_parameters
        return left / (2 * self.shape.cache_values)


def choose_engines(config: Config, fit: MemoryFit) -> Engines:
    """Choose each stage's engine from the config, assuming that vLLM is available."""
    asked, data, size = config.target.engine, config.data, config.target.tensor_parallel
    is_known = VLLM in fit.shape.tapped_by
    repays = fit.gpus > 0 and is_known and fit.shape.parameters >= REPAYS_START
    writes = not config.server.url and bool(data.self_prompts or data.replies == "generate")
    images = fit.has_images and is_known and BUILTIN not in (asked, config.capture.engine)
    needed = bool(fit.unsupported_reason or images) and asked != BUILTIN
    # Ours is the quicker where it packs documents, and stops at the last tap.
    quicker = asked != BUILTIN and repays and not (fit.shape.packs and fit.is_hopper)
    writer = VLLM if needed or (asked == "auto" and repays) else _named(asked)
    capturer = config.capture.engine
    capturer = VLLM if capturer == "auto" and (needed or quicker) else _named(capturer)
    trains = config.train.steps > 0
    return Engines(
        generate=writer if writes and trains else BUILTIN,
        capture=capturer if trains else BUILTIN,
        evaluate=VLLM if needed else BUILTIN,
        tensor_parallel=fit.tensor_parallel if size == "auto" else size,
        weight_bytes=fit.weight_bytes,
        has_reference=not fit.without_reference,
        images=images,
    )


def _named(setting: str) -> str:
    return BUILTIN if setting == "auto" else setting


def vllm_cache_bytes(gpu_bytes: float, weight_bytes: float) -> int:
    """The bytes left for vLLM's KV cache on one GPU."""
    return max(GIB, int(VLLM_USABLE * gpu_bytes - weight_bytes) - VLLM_WORKSPACE)


def vllm_sequences(shape: TargetShape, cache_bytes: int) -> int:
    """How many sequences vLLM is to decode at once: about as many as its KV cache holds."""
    each = 2 * shape.cache_values * USUAL_TOKENS + shape.recurrent_bytes
    return max(FEWEST_SEQUENCES, min(MOST_SEQUENCES, cache_bytes // each // 16 * 16))
