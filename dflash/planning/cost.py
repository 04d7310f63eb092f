"""The cost model: a run's time, disk and memory, by stage. docs/performance.md gives its basis."""

import math
import operator
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist, fmean

from dflash.catalog.engines import VLLM
from dflash.catalog.gpus import FP8_FROM, GPUS, HOPPER
from dflash.config import Config, TrainConfig
from dflash.drafter.precision import FP8_WIDTH, suits_fp8, trains_in_fp8
from dflash.drafter.recipe import SHORTLIST_SHARE, choose_schedule
from dflash.drafter.spec import DrafterSpec, row_flops
from dflash.planning.engines import (
    CACHE_IN_FLIGHT,
    GIB,
    VLLM_USABLE,
    Engines,
    MemoryFit,
    choose_engines,
    vllm_cache_bytes,
    vllm_sequences,
)
from dflash.planning.estimate import bytes_per_token, fits_disk
from dflash.planning.experiment import Experiment
from dflash.planning.topology import Rates, training_layout
from dflash.target.spec import TargetShape

# Shares of a device's peak: of its arithmetic, and for decoding of its memory's bandwidth.
CAPTURE_SHARE, TRAIN_SHARE, DECODE_SHARE, VLLM_DECODE_SHARE = 0.54, 0.61, 0.25, 0.85
VLLM_CACHE_SHARE = 0.7  # at which its attention reads the KV cache
NARROW = 600  # a model of this width reaches half of those shares of a GPU's arithmetic
PADDING = 1.75  # of capture, where documents cannot be packed
EXPERTS = 0.73  # of that share, for an MoE target: each expert's matmuls are small
FP8_GAIN = 1.5
VLLM_MOST_TOKENS = 20_000  # that a replica writes in a second, however small the target
CAPTURE_MOST_TOKENS = 250_000  # and that a rank captures and stores
# What DFlash 2 adds to training, in bytes moved: for a value in a layer, and for a slot's selector.
CONVOLVED_BYTES, SELECTED_BYTES = 310, 340_000
STEP_SECONDS = 0.003  # of any step, in small kernels and in waiting for the device
TRACE_SECONDS = 6.0  # in which a drafter loads its compiled graphs
VLLM_START_SECONDS, VLLM_WARM_START_SECONDS = 74.0, 29.0  # the second with its compile cache
HYBRID_TUNING_SECONDS = 100.0  # of its recurrent kernels, at vLLM's first start
LOAD_RATE, DISK_RATE = 5e9, 1e9  # bytes a second: weights from the page cache, and checkpoints
TOKENIZED = 5e5  # tokens a second, in prepare
ROW_FILL = 0.97
REPLY_TOKENS = NormalDist(math.log(450), 0.8)  # their logarithm, before they are cut off
EVALUATION_PROMPTS = 60


@dataclass(frozen=True)
class Device:
    flops: float  # dense, in bf16
    bandwidth: float  # of its memory, in bytes a second
    gib: float
    start_seconds: float = 11.0  # of a stage: imports, and its ranks' start
    compile_seconds: float = 90.0
    capability: tuple[int, int] = (0, 0)

    @property
    def is_gpu(self) -> bool:
        return self.compile_seconds > 0

    @property
    def has_fp8(self) -> bool:
        return self.capability >= FP8_FROM


def card(name: str) -> Device:
    """The cost model's device for a GPU named in catalog/gpus.py."""
    gpu = GPUS[name]
    return Device(gpu.flops, gpu.bandwidth, gpu.gib, capability=gpu.capability)


def processor(cores: int, dtype: str, gib: float) -> Device:
    return Device(cores * (260e9 if dtype == "bfloat16" else 90e9), cores * 40e9, gib, 5.0, 0.0)


@dataclass(frozen=True)
class Text:
    """The size of the corpus, as far as it is known or guessed."""

    documents: float = 0.0
    tokens: float = 0.0
    written: float = 0.0  # by the target
    read: float = 0.0  # by it, if each shared prefix is read once
    kept: float = 0.0  # in excerpts, which are stored and trained on
    attended: float = 0.0  # the sum of all tokens' contexts
    decoded: float = 0.0  # the same of those written
    reused_replies: float = 0.0  # of the tokens written, those that other caches hold
    reused_states: float = 0.0  # the same of those kept

    def __add__(self, other: "Text") -> "Text":
        return Text(*map(operator.add, astuple(self), astuple(other)))

    def scaled(self, factor: float) -> "Text":
        return Text(*(factor * figure for figure in astuple(self)))


@dataclass(frozen=True)
class Cost:
    hours: float = 0.0
    gpu_hours: float = 0.0
    disk_gib: float = 0.0
    peak_gib: float = 0.0  # on one device
    cached: bool = False

    @classmethod
    def total(cls, by_stage: Mapping[str, "Cost"]) -> "Cost":
        hours, gpu_hours, disk, peak, _ = zip(*map(astuple, by_stage.values()), strict=True)
        return cls(sum(hours), sum(gpu_hours), sum(disk), max(peak))


def flops_by_step(config: Config, spec: DrafterSpec, length: float) -> list[float]:
    """The training FLOPs of a row of documents this long, in each hundredth of a run."""
    train, schedule = config.train, replace(choose_schedule(config), steps=100)
    listed = min(spec.vocab_size, max(train.row_tokens, int(spec.vocab_size * SHORTLIST_SHARE)))

    @cache
    def flops(size: int, shortlist: bool) -> float:
        contexts = [min(int(length / 2), spec.reach)] * (train.row_slots // size)
        vocabulary = listed if shortlist else spec.vocab_size
        return row_flops(spec, train.row_tokens, contexts, size, vocabulary)

    return [flops(*schedule.phase_at(step)) for step in range(1, 101)]


def mean_reply(most: int) -> float:
    lengths = [math.exp(REPLY_TOKENS.inv_cdf((n + 0.5) / 100)) for n in range(100)]
    return sum(min(length, most) for length in lengths) / 100


def _start(engine: str, after_warmup: bool = False) -> float:
    seconds = VLLM_WARM_START_SECONDS if after_warmup else VLLM_START_SECONDS
    return seconds if engine == VLLM else 0.0


def step_tokens(train: TrainConfig) -> float:
    return ROW_FILL * train.rows_per_step * train.row_tokens


def count_steps(config: Config, text: Text) -> int:
    train = config.train
    return math.ceil(train.epochs * text.kept / step_tokens(train)) if train.epochs else train.steps


@dataclass(frozen=True)
class Model:
    experiment: Experiment
    target: TargetShape
    device: Device
    text: Text
    measured: Rates | None = None  # by warmup
    has_images: bool = False  # the data does, and the target reads them
    disk: float = math.inf  # free, in bytes

    def costs(self) -> dict[str, Cost]:
        """The cost of each stage, as if none were finished."""
        config, start = self.experiment.config, self.device.start_seconds
        loading = start + self._weight_bytes / LOAD_RATE
        weights, drafter = self._weight_bytes / GIB, self._spec.parameters / GIB
        warming = self.device.compile_seconds + _start(self._engines.capture)
        if self._engines.capture == VLLM and self.target.recurrent_layers:
            warming += HYBRID_TUNING_SECONDS
        costs = {
            "validate": self._cost(start, weights),
            "warmup": self._cost(loading + warming, peak=self._train_gib),
            "prepare": self._prepare(),
            "generate": self._generate(loading),
            "capture": self._capture(loading),
            "train": self._train(loading),
            "export": self._cost(start + drafter, 2 * self._itemsize * drafter),
            "evaluate": self._evaluate(loading),
        }
        if config.bench.wanted:  # a server takes about four minutes on one GPU
            seconds = config.bench.max_servers * 240 if self.device.is_gpu else 6 * 90
            costs["bench"] = self._cost(seconds)
        unneeded = () if config.train.steps else ("warmup", "generate", "capture", "train")
        return {stage: cost for stage, cost in costs.items() if stage not in unneeded}

    def _prepare(self) -> Cost:
        """The cost of prepare, which never sees the target's own prompts."""
        own = self.experiment.config.data.own_prompts
        given = self.text.scaled(max(0, 1 - own / max(self.text.documents, 1)))
        read = given.tokens - given.written
        return self._cost(given.documents * 6e-4 + read / TOKENIZED, 5 * read / GIB)

    def _generate(self, loading: float) -> Cost:
        config, disk = self.experiment.config, 5 * self.text.tokens / GIB
        if not self.text.written:
            return Cost(disk_gib=disk)
        engine = self._engines.generate
        on_server = self.device.is_gpu and (config.server.url or engine == VLLM)
        reading, peak = self._decoding_on_vllm() if on_server else self._decoding_in_ours()
        computing = self._token_flops(self.target.active_parameters) / self._target_flops
        read = self.text.read if on_server else self.text.tokens  # its prefix cache has the rest
        seconds = self.text.written * reading + read * computing
        if on_server:
            each = self._engines.tensor_parallel
            seconds = max(seconds, each * self.text.written / VLLM_MOST_TOKENS)
        seconds *= 1 - self.text.reused_replies / self.text.written
        seconds = loading + _start(engine) + seconds / self._devices
        return self._cost(seconds, disk, peak / GIB, shared=True)

    def _decoding_in_ours(self) -> tuple[float, float]:
        """The built-in engine's seconds of reading memory per token, and its bytes per device."""
        text, data = self.text, self.experiment.config.data
        length = max(128, (text.tokens - text.written) / text.documents) + data.usual_new_tokens
        cache = self.target.cache_values * self._itemsize * length
        free = max(self.device.gib * GIB - self._weight_bytes, 0)
        batch = max(1, min(free / 2 / cache, self.text.documents / self._devices, 4096))
        read = self._weight_bytes / batch + cache
        return read / self.device.bandwidth / DECODE_SHARE, self._weight_bytes + batch * cache

    def _decoding_on_vllm(self) -> tuple[float, float]:
        """vLLM's seconds of reading memory per token, and its bytes per device.

        It reads only the tokens that are there, and rewrites recurrent states.
        """
        target, each, memory = self.target, self._engines.tensor_parallel, self.device.gib * GIB
        cache = each * vllm_cache_bytes(memory, self._weight_bytes / each)
        context = self.text.decoded / self.text.written
        held = 2 * target.cache_values * context * self.text.read / self.text.tokens
        batch = max(1, min(vllm_sequences(target, cache), CACHE_IN_FLIGHT * cache / held))
        read = (self._weight_bytes / batch + 2 * target.recurrent_bytes) / VLLM_DECODE_SHARE
        read += target.cache_values * self._itemsize * context / VLLM_CACHE_SHARE
        return read / self.device.bandwidth, VLLM_USABLE * memory

    def _capture(self, loading: float) -> Cost:
        if self.streams:
            return Cost()
        rows = (self.text.kept - self.text.reused_states) / self.experiment.config.train.row_tokens
        engine = self._engines.capture
        ranks = max(1, self._devices // self.gpus_of_a_target)
        seconds = rows * self._rates(whole_blocks=True).capture_row / ranks
        seconds += _start(engine, after_warmup=True)
        disk = self.state_bytes / GIB
        return self._cost(loading + seconds, disk, self._target_gib(engine), shared=True)

    def _train(self, loading: float) -> Cost:
        experiment, train = self.experiment, self.experiment.config.train
        rows, topology = train.rows_per_step, experiment.config.topology
        engine, each = self._engines.capture, self.gpus_of_a_target
        layout = training_layout(
            topology, experiment.gpus, self.streams, rows, self._rates(True), each
        )
        steps, checkpoint = count_steps(experiment.config, self.text), self._checkpoint_bytes
        seconds = steps * self._rates(False).step_seconds(layout, rows)
        seconds += (math.ceil(steps / train.checkpoint_every) + 1) * checkpoint / DISK_RATE
        targets_start = loading + _start(engine, after_warmup=True)
        drafters_start = self.device.start_seconds + TRACE_SECONDS * self.device.is_gpu
        seconds += max(drafters_start, targets_start * self.streams)
        peak = max(self._train_gib, self._target_gib(engine) * self.streams)
        return self._cost(seconds, self._kept_checkpoint_bytes / GIB, peak, shared=True)

    def _evaluate(self, loading: float) -> Cost:
        """The cost of evaluate, which makes two passes over the prompts in batches.

        A few prompts take a third pass or, without CUDA graphs, three passes one at a time.
        """
        settings = self.experiment.config.evaluate
        step = max(self._weight_bytes / self.device.bandwidth / (2 * DECODE_SHARE), 0.002)
        batched = 2 * self.target.active_parameters * EVALUATION_PROMPTS / self._target_flops
        alone = 9 * settings.timed_prompts * step
        if self.device.is_gpu and not self.target.experts:
            alone = min(alone, step)
        seconds = mean_reply(settings.usual_new_tokens) * (alone + 2 * step + 6 * batched)
        engine = self._engines.evaluate
        return self._cost(loading + _start(engine) + seconds, peak=self._target_gib(engine))

    def _rates(self, whole_blocks: bool) -> Rates:
        """The seconds of capturing a row, training on it and updating, measured or modelled.

        With `whole_blocks` they are those of the last phase, which warmup times, and otherwise the
        mean over the recipe's phases.
        """
        train, target, spec = self.experiment.config.train, self.target, self._spec
        length = self.text.kept / max(self.text.documents, 1)
        flops = flops_by_step(self.experiment.config, spec, length)
        recipe = choose_schedule(self.experiment.config).recipe
        body = target.active_parameters - target.vocab_size * target.hidden_size
        if self._engines.capture == VLLM:
            passes = 1 / self._engines.tensor_parallel
        else:
            passes = (spec.target_layer_ids[-1] + 1) / target.layers
            passes *= PADDING if self.device.is_gpu and not target.packs else 1
        on_hopper = self.device.capability == HOPPER and self._itemsize == 2
        fp8 = trains_in_fp8(self.experiment.config, spec, on_hopper)
        gain = FP8_GAIN if fp8 and spec.hidden_size >= FP8_WIDTH else 1
        moved = CONVOLVED_BYTES * spec.layers * spec.hidden_size + SELECTED_BYTES
        added = spec.convolves * train.row_slots * moved / self.device.bandwidth
        rows = [one / self._flops(TRAIN_SHARE) / gain + added for one in flops]
        muon = 25 * target.hidden_size * bool(recipe.muon) / self._flops(1)
        rates = self.measured or Rates(
            capture_row=2 * body * passes * train.row_tokens / self._target_flops,
            train_row=rows[-1],
            update=STEP_SECONDS + self._spec.parameters * (40 / self.device.bandwidth + muon),
        )
        share = 1 if whole_blocks else fmean(rows) / rows[-1]
        # A row of excerpts costs the reading of their documents, whose attention is dearer too.
        shares = target.packs if self._engines.capture != VLLM else target.is_all_full_attention
        read = self.text.read if shares and self.device.is_gpu else self.text.tokens
        longer = read / max(self.text.kept, 1) * self._token_flops(body) / (2 * body)
        capture_row = max(rates.capture_row * longer, train.row_tokens / CAPTURE_MOST_TOKENS)
        return Rates(capture_row, rates.train_row * share, rates.update)

    def _token_flops(self, parameters: int) -> float:
        """The target's FLOPs for a token: these weights, and attention at the mean context."""
        target, context = self.target, self.text.attended / max(self.text.tokens, 1)
        width = target.heads * target.head_dim * target.attention_layers
        return 2 * parameters + 4 * width * context

    def _flops(self, share: float) -> float:
        if not self.device.is_gpu:
            return self.device.flops * share
        width = self.target.hidden_size
        return self.device.flops * share * min(1, width / (width + NARROW) * (4096 + NARROW) / 4096)

    def _cost(self, seconds: float, disk: float = 0, peak: float = 0, shared: bool = False) -> Cost:
        """The cost of a stage that holds all of a node's GPUs or, if `shared`, every node's."""
        gpus = self.experiment.gpus * (self.experiment.config.topology.nodes if shared else 1)
        return Cost(seconds / 3600, gpus * seconds / 3600, disk, peak)

    def _target_gib(self, engine: str) -> float:
        return 1.2 * self._weight_bytes / self._engines.gpus_each(engine) / GIB

    @cached_property
    def fit(self) -> MemoryFit:
        node = self.experiment.gpus, int(self.device.gib * GIB), self.device.capability == HOPPER
        return MemoryFit(self.target, self._itemsize, *node, self._spec.parameters, self.has_images)

    @property
    def streams(self) -> bool:
        """Whether hidden states are streamed, as `auto` does too if they do not fit the disk."""
        is_auto = self.experiment.config.topology.mode == "auto"
        fits = fits_disk(self.state_bytes, self.disk - self._kept_checkpoint_bytes)
        return self.experiment.streams or (is_auto and not fits)

    @property
    def state_bytes(self) -> float:
        """The bytes of the hidden states that no cache holds yet."""
        each = bytes_per_token(self.experiment.config, self.experiment.dtype, self.target)
        return (self.text.kept - self.text.reused_states) * each

    @property
    def suits_fp8(self) -> bool:
        """Whether validate would neither refuse train.fp8 nor warn of it."""
        can = self.device.has_fp8 and self.experiment.dtype == "bfloat16"
        return can and suits_fp8(self.experiment.config, self._spec)

    @property
    def gpus_of_a_target(self) -> int:
        """The GPUs of one rank that captures."""
        return self._engines.gpus_each(self._engines.capture)

    @cached_property
    def _engines(self) -> Engines:
        """The engine that each stage would use, assuming that vLLM is available."""
        return choose_engines(self.experiment.config, self.fit)

    @property
    def _target_flops(self) -> float:
        return self._flops(CAPTURE_SHARE) * (EXPERTS if self.target.experts else 1)

    @property
    def _train_gib(self) -> float:
        """A drafter rank's peak memory in training, in GiB.

        It counts weights, gradients and moments; the embedding and the head; and a row's
        activations.
        """
        spec, train = self._spec, self.experiment.config.train
        kept = 26 if spec.convolves else 10  # tensors of the hidden size, in a layer
        slot = spec.layers * (kept * spec.hidden_size + 3 * spec.intermediate_size)
        values = train.row_slots * slot / (spec.layers if train.recompute else 1) / 2
        values += 2 * spec.vocab_size * spec.hidden_size + 6 * train.row_tokens * spec.context_width
        return (18 * self._spec.parameters + self._itemsize * values) / GIB

    @property
    def _checkpoint_bytes(self) -> int:
        return 10 * self._spec.parameters

    @property
    def _kept_checkpoint_bytes(self) -> int:
        return (self.experiment.config.train.keep_checkpoints + 1) * self._checkpoint_bytes

    @cached_property
    def _spec(self) -> DrafterSpec:
        return self.experiment.drafter_spec(self.target)

    @property
    def _itemsize(self) -> int:
        return 2 if self.experiment.dtype == "bfloat16" else 4

    @property
    def _weight_bytes(self) -> int:
        is_packed = self.target.is_packed
        return self._engines.weight_bytes if is_packed else self.target.parameters * self._itemsize

    @property
    def _devices(self) -> int:
        return max(1, self.experiment.gpus) * self.experiment.config.topology.nodes
