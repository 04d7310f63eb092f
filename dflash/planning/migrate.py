"""All that is known of earlier releases: how to read their files, and how to find their work.

"The first release" is commit 12a62e6, and "the second" is 2a50516. CHANGELOG.md tells users.
"""

import heapq
import logging
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dflash.catalog.heads import HEADS
from dflash.config import MOST_TOKENS, Config, HubData
from dflash.data.hub import list_split
from dflash.drafter.recipe import RECIPES, choose_schedule
from dflash.errors import Damaged, HubFailure, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, short_hash
from dflash.planning.keys import KEYED, InputHashes, costly_keys
from dflash.planning.paths import STARTER, Paths
from dflash.planning.pins import LISTING_VERSION, pins_in_use
from dflash.planning.records import (
    TOKENIZATION_VERSION,
    GenerateRecord,
    PrepareRecord,
    TrainRecord,
    stored_progress,
)
from dflash.planning.seals import as_they_are
from dflash.sources import MODEL_FILES, is_local, loaded_files, model_folder
from dflash.system.files import read_json, user_path
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.preparation import HELD_OUT_ROW, Preparation
from dflash.tokens.shards import Digest, Document, Shard, reply_bounds, shard_path
from dflash.tokens.template import Template

log = logging.getLogger(__name__)

# The production overlays hold out so many conversations. At first they held out none, at this rate.
OVERLAYS_HELD_OUT, OVERLAYS_RATE = 256, 1e-3

# The shipped configs' costly settings that have changed: each in both releases, and today.
_HEAD = {"drafter.architecture": ("dflash", "dflash2")}
_SAMPLED = {"data.default_temperature": (0.0, 0.7)}
_TEXT = _SAMPLED | {"data.self_prompts": (400_000, 250_000)}
_ROWS = {"train.rows_per_step": (24, 12), "train.row_tokens": (12288, 20480)}
RESHIPPED: dict[str, dict[str, tuple[Any, Any]]] = {
    "config.yaml": {
        "drafter.layers": (2, 1),
        "drafter.block_size": (8, 4),
        "train.steps": (280, 480),
    },
    "smollm2-gpu.yaml": {
        **_HEAD,
        **_SAMPLED,
        "data.self_prompts": (4096, 12288),
        "train.row_tokens": (5120, 10240),
        "train.steps": (2500, 1250),
    },
    "qwen3-8b.yaml": {**_HEAD, **_TEXT, **_ROWS, "train.steps": (4000, 3000)},
    "qwen3-8b-dspark.yaml": {**_TEXT, **_ROWS, "train.steps": (5700, 3000)},
    "qwen3-30b-a3b.yaml": {**_HEAD, **_TEXT, **_ROWS, "train.steps": (4000, 3000)},
    "qwen3.6-27b.yaml": {
        **_HEAD,
        **_TEXT,
        "train.row_tokens": (6144, 10240),
        "train.steps": (8000, 3000),
    },
}


# Stored files, in today's form.


def defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved experiment's defaults. Any that it does not record is the value that keys omit.

    The releases that recorded none set two lengths in their shipped configs, which now leave them
    out. So those stay as they were.
    """
    data = saved["config"]["data"]
    shipped = {f"data.{key}": data[key] for key in ("max_length", "max_new_tokens")}
    recorded = saved.get("defaults") or shipped
    return {key: recorded.get(key, value) for key, value in KEYED.items()}


def began_earlier(kept_defaults: Mapping[str, Any]) -> bool:
    """Whether an experiment with these defaults was begun by the first release or the second."""
    return not kept_defaults["drafter.sliding_window"]


def reshipped(config_file: Path) -> dict[str, tuple[Any, Any]]:
    """What an upgrade changed in this file: nothing, unless it is one that today's code ships."""
    changes, shipped = RESHIPPED.get(config_file.name), STARTER / "config" / config_file.name
    return changes if changes and shipped.read_bytes() == config_file.read_bytes() else {}


def progress(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's progress. Version 1 had `design`, and every head's sizes in its spec."""
    spec = dict(stored["spec"])
    if "architecture" not in spec:
        sizes = {size: spec.pop(size, 0) for kind in HEADS.values() for size in kind.sizes}
        head = {size: value for size, value in sizes.items() if value}
        names = (name for name, kind in HEADS.items() if kind.sizes.keys() == head.keys())
        spec |= {"architecture": next(names), "head": head}
    return {key: value for key, value in stored.items() if key != "design"} | {"spec": spec}


def weights(stored: Mapping[str, Any], new: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A checkpoint's weights, plus the `new` drafter's probe if the checkpoint has none."""
    if "probe.weight" in new and "probe.weight" not in stored:
        log.warning(
            "This run began under another version of its recipe, and goes on under this one. To "
            "start it afresh, delete %s.",
            folder,
        )
        return {**stored, "probe.weight": new["probe.weight"]}
    return dict(stored)


def capture_plan(stored: Mapping[str, Any], documents: int) -> dict[str, Any]:
    """A capture plan. Up to version 2 it held whole documents.

    Version 1 had the corpus in order, and named each shard's first document.
    """
    plan = {"excerpts": [(document, 0) for document in range(documents)], **stored}
    if "starts" in stored:
        sizes = np.diff([*stored["starts"], documents]).tolist()
        plan["homes"] = [(n, index) for n, size in enumerate(sizes) for index in range(size)]
    return plan


def held_out(stored: Mapping[str, Any]) -> list[list[dict[str, Any]]]:
    """The held-out sessions. Version 1 had single conversations."""
    return (
        stored["sessions"] if "sessions" in stored else [[one] for one in stored["conversations"]]
    )


def summary(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A summary.json, with the fields that the first release did not write."""
    best = {f"best_{key}": stored.get(key) for key in ("speedup", "speedup_interval")}
    return {**best, "served": None, "evaluation": None, "resolved": {}, **stored}


# Pins.


def recover_pins(hashes: HashCache) -> None:
    """Take over the pins that earlier releases kept among the files' hashes."""
    with suppress(OSError, ValueError, TypeError):
        stored = dict(read_json(hashes.path))
        earlier = {name: one for name, one in stored.items() if not isinstance(one, list)}
        hashes.pins = earlier | hashes.pins


def listing(hashes: HashCache, wanted: HubData) -> dict[str, Any]:
    """A split's files. One that the first release listed is listed again, at the same commit."""
    if "version" not in (pinned := hashes.listing(wanted)):
        with suppress(HubFailure):
            at_commit = wanted.model_copy(update={"revision": pinned["commit"]})
            hashes.pins[str(wanted)] = list_split(at_commit) | {"version": LISTING_VERSION}
    return hashes.pins[str(wanted)]


def revision(hashes: HashCache, model: str, asked: str, key: str = "target.model") -> str:
    """A model's commit or hash. The first release hashed more files: its hash stays if in use."""
    own, folder = hashes.revision(model, asked, key), user_path(model)
    if is_local(model) and (name := f"folder {own}") not in hashes.pins:
        loaded = {path.name: hashes.content(path) for path in loaded_files(folder)}
        in_use = list(pins_in_use().values())
        others = [p for glob in MODEL_FILES for p in folder.glob(glob) if p.name not in loaded]
        remembered = {
            Path(path).name: stamp[-1]
            for path, stamp in hashes.known.items()
            if Path(path).parent == folder.resolve() and Path(path).name not in loaded
            if any(map(Path(path).match, MODEL_FILES))
        }
        earlier = [short_hash(loaded | remembered)]
        if in_use and own not in in_use:
            earlier.append(short_hash(loaded | {p.name: hashes.content(p) for p in others}))
        if found := next((one for one in earlier if one != own and one in in_use), None):
            hashes.pins[name] = found
    return hashes.pins.get(f"folder {own}", own)


# The first release's work, which is under other keys than today's settings give.


def with_stored_work(
    experiment: Experiment, asked: Config, inputs: InputHashes, hashes: HashCache
) -> Experiment:
    """The experiment, changed so that its keys find all of the first release's work that holds.

    `asked` is its config as the user gave it, which may hold some out although it has no sources.
    """
    finder = _Finder(inputs, hashes.pins)
    experiment = finder.with_its_rate(experiment, asked.evaluate.held_out == OVERLAYS_HELD_OUT)
    return finder.tokenized(finder.with_all_its_data(experiment))


class _Finder:
    def __init__(self, inputs: InputHashes, pins: dict[str, Any]) -> None:
        self.inputs, self.pins = inputs, pins

    def with_its_rate(self, experiment: Experiment, is_overlay: bool) -> Experiment:
        """Keep the learning rate at which the first release began a run, if it did.

        In that release, `auto` was the recipe's rate for steps of any size.
        """
        config, now = experiment.config, choose_schedule(experiment.config)
        rates = [OVERLAYS_RATE] * is_overlay
        rates += [] if config.drafter.init else [RECIPES[config.train.recipe].lr]
        for lr in rates if config.train.lr == "auto" else []:
            earlier = experiment.changed(train={"lr": lr})
            whole = earlier.changed(evaluate={"held_out": 0}) if is_overlay else earlier
            if lr != now.recipe.lr and self._began_then(self._paths(self.tokenized(whole))):
                _say(
                    f"The learning rate stays {lr:g}, at which an earlier release began this run. "
                    f"To train again at today's, set train.lr to {now.recipe.lr:g}."
                )
                return earlier
        return experiment

    def with_all_its_data(self, experiment: Experiment) -> Experiment:
        """Hold nothing out of a production overlay's data, if that was all trained on."""
        whole = experiment.changed(evaluate={"held_out": 0})
        is_overlay = experiment.config.evaluate.held_out == OVERLAYS_HELD_OUT
        if not (is_overlay and _is_tokenized_before(self._paths(self.tokenized(whole)), 2)):
            return experiment
        _say(
            "Nothing is held out, since an earlier release began on all of this data. To hold some "
            f"out and train again, set evaluate.held_out to any number but {OVERLAYS_HELD_OUT}."
        )
        return whole

    def tokenized(self, experiment: Experiment) -> Experiment:
        """Take an earlier release's keys, unless what it stored under them was read wrongly.

        Keys name a reading only once an earlier one has failed this test, or for named templates.
        """
        readings = [experiment.model_copy(update={"reading": n}) for n in (0, 2, 3)]
        paths = list(map(self._paths, readings))
        has_work = [
            any(one.folder(s).exists() for s in ("generate", "capture", "train")) for one in paths
        ]
        for index, (own, old) in enumerate(zip(readings[:-1], paths, strict=False)):
            if any(has_work[index + 1 :]):
                continue
            verdict = f"reading {TOKENIZATION_VERSION} of {old.keys['generate']}"
            if verdict not in self.pins and _is_tokenized_before(old, TOKENIZATION_VERSION):
                self.pins[verdict] = _was_tokenized_rightly(experiment, old)
            is_begun = any(later.folder("prepare").exists() for later in paths[index + 1 :])
            if self.pins.get(verdict, own.reading >= experiment.reading and not is_begun):
                return own
        return readings[-1]

    def _began_then(self, paths: Paths) -> bool:
        """Whether the first release began this training. Today's checkpoints would not show it."""
        stored = map(stored_progress, paths.folder("train").glob("step-*.safetensors"))
        if any(
            one and "architecture" not in one["spec"] and one.get("design", 1) == 1
            for one in stored
        ):
            self.pins[f"first release {paths.keys['train']}"] = True
        is_there = paths.folder("train").exists()
        return is_there and f"first release {paths.keys['train']}" in self.pins

    def _paths(self, experiment: Experiment) -> Paths:
        return Paths("", costly_keys(experiment, self.inputs), False)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _is_tokenized_before(paths: Paths, reading: int) -> bool:
    with suppress(UserError):
        if GenerateRecord.read(paths).reading < reading:
            return True
    return _earlier_digest(paths, reading) is not None


def _was_tokenized_rightly(experiment: Experiment, paths: Paths) -> bool:
    """Whether today's code gives the same documents, and the same prompt for each reply."""
    _say("Reading the data again, once, to see if an earlier release's work holds.")
    try:
        same = _is_the_same(experiment, paths)
    except HubFailure:
        raise
    except UserError:  # prepare will say what it is
        same = False
    if not same:
        _say(
            "This release reads the data differently, so it starts from prepare. The earlier "
            "work stays in results/cache/."
        )
    return same


def _is_the_same(experiment: Experiment, paths: Paths) -> bool:
    settings, data = experiment.config.target, experiment.config.data_for(MOST_TOKENS)
    template = Template.load(
        model_folder(settings.model, experiment.revision, weights=False), settings
    )
    digest, shards = Digest(), 0
    preparation = Preparation(as_they_are(experiment.sources), data, template, quiet=True)
    if size := experiment.config.evaluate.held_out:
        _hold_out_by_opening(preparation, size)
    for prepared in preparation.shards():
        for document in prepared:
            digest.add(document)
        if stored := _written(paths, shards):
            if data.replies == "keep":
                if [d.checksum() for d in stored] != [d.checksum() for d in prepared]:
                    return False
            elif not _replays(template, prepared, stored, data.longest):
                return False
        shards += 1
    for document in _written(paths, shards)[:1] if data.self_prompts else []:
        if not template.frames(document.tokens[~document.supervised]):
            return False
    return _earlier_digest(paths) in (None, str(digest))


def _hold_out_by_opening(preparation: Preparation, size: int) -> None:
    """Hold out as the second release did: the usable conversations whose openings hash highest."""
    openings, seen, best = dict[int, int](), set[int](), list[int]()
    for index, _, example in preparation.index.examples(range(len(preparation.index.calls))):
        one = preparation.parser.conversation(example)
        text = ascii([one.messages[: one.reply_turns()[0]], one.tools, one.variables])
        draw = openings[index] = xxhash.xxh3_64_intdigest(text.encode(), preparation.data.seed)
        if draw not in seen and (len(best) < size or draw > best[0]):
            if not preparation.fits(one):
                continue
            (heapq.heappush if len(best) < size else heapq.heapreplace)(best, draw)
        seen.add(draw)
    held = set(heapq.nlargest((len(seen) if len(best) == size else len(best)) // 2, best))
    preparation.leave_out(lambda index: openings[index] in held, HELD_OUT_ROW)


def _replays(
    template: Template, openings: list[Document], stored: list[Document], most: int
) -> bool:
    """Whether each stored reply follows the prompt that it would be given today."""
    turns = deque(
        (document.tokens[:start], document.tokens[start:end].tolist())
        for document in stored
        for start, end in reply_bounds(document)
    )
    for opening in openings:
        dialogue = Dialogue(template, opening, most)
        while turns and dialogue.open and np.array_equal(turns[0][0], dialogue.document.tokens):
            dialogue.answer(turns.popleft()[1])
    return not turns


def _written(paths: Paths, number: int) -> list[Document]:
    try:
        return list(Shard(shard_path(paths.folder("generate"), number)))
    except Damaged:  # it is missing, or will be written anew
        return []


def _earlier_digest(paths: Paths, reading: int = TOKENIZATION_VERSION) -> str | None:
    for read in (
        lambda: TrainRecord.read(paths).upstream.prepare,
        lambda: PrepareRecord.read(paths),
    ):
        with suppress(UserError):
            if (record := read()).reading < reading:
                return record.digest
    return None
