"""dflash-workflow show: a few documents as the drafter gets them, with their spans marked."""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from dflash.commands.folder import experiments
from dflash.data.images import ImageReader
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.paths import SAVED
from dflash.planning.resolve import plan_experiment
from dflash.planning.seals import as_they_are
from dflash.sources import config_file, model_folder
from dflash.target.spec import read_config as read_target_config
from dflash.target.spec import reads_images
from dflash.tokens.preparation import Preparation
from dflash.tokens.shards import Document, Shard, reply_bounds
from dflash.tokens.template import Template

LOOKED_AT = 2000  # examples, among which calls are joined
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # data must not command the terminal


def show(name: str | None, configfile: list[Path], count: int) -> None:
    if count < 1 or (name and configfile):
        raise UserError("Give a --count from 1, and at most one of --name and --configfile.")
    disable_progress_bars()
    experiment = _experiment(name, configfile)
    settings, encoding = experiment.config.target, sys.stdout.encoding
    template = Template.load(
        model_folder(settings.model, experiment.revision, weights=False), settings
    )
    if not (documents := list(itertools.islice(_documents(experiment, template), count))):
        raise UserError(
            "There are no documents yet. Set data.sources, or have the target write its own: "
            "`snakemake generate --cores all`."
        )
    for number, document in enumerate(documents, 1):
        supervised = int(document.supervised.sum())
        about = f"{supervised} supervised, in «»" if supervised else "for the target to answer"
        size = f"{len(document.tokens)} tokens, {about}"
        print(f"--- {experiment.config.name}, document {number}: {size}")
        text = CONTROL.sub(lambda found: ascii(found[0])[1:-1], marked(template, document))
        print(text.encode(encoding, "replace").decode(encoding), end="\n\n")


def marked(template: Template, document: Document) -> str:
    edges = [0, *itertools.chain(*reply_bounds(document)), len(document.tokens)]
    runs = (
        template.decode_raw(document.tokens[a:b].tolist()) for a, b in itertools.pairwise(edges)
    )
    return "".join(f"«{run}»" if index % 2 else run for index, run in enumerate(runs))


def _experiment(name: str | None, overlays: list[Path]) -> Experiment:
    saved = {home.name: home / SAVED for home in experiments() if (home / SAVED).exists()}
    if name and name not in saved:
        raise UserError(
            f"{name} has not run here. Give its --configfile, or a --name of: "
            f"{', '.join(saved) or 'none'}."
        )
    if overlays or not saved:
        experiment = plan_experiment(read_config([Path("config/config.yaml"), *overlays]))
    else:
        path = saved[name] if name else max(saved.values(), key=lambda path: path.stat().st_mtime)
        experiment = Experiment.model_validate_json(path.read_bytes())
    if problem := experiment.unresolved.get("target") or experiment.unresolved.get("data"):
        raise UserError(problem)
    return experiment


def _documents(experiment: Experiment, template: Template) -> Iterator[Document]:
    """The experiment's documents in their latest form: with replies, prepared, or raw."""
    for stage in ("generate", "prepare"):
        if shards := sorted(experiment.paths.folder(stage).glob("shard-*.arrow")):
            return itertools.chain.from_iterable(map(Shard, shards))
    files, data = as_they_are(experiment.sources), experiment.config.data
    images = ImageReader(data) if data.images and _reads_images(experiment) else None
    return _from_files(
        Preparation(files, data, template, since=experiment.since, most=LOOKED_AT, images=images)
    )


def _reads_images(experiment: Experiment) -> bool:
    settings = experiment.config.target
    folder = config_file(settings.model, experiment.revision).parent
    return reads_images(read_target_config(folder, settings.trust_remote_code))


def _from_files(preparation: Preparation) -> Iterator[Document]:
    yield from itertools.chain.from_iterable(preparation.shards())
    if preparation.tally.read and not preparation.tally.kept:
        raise UserError(f"Every example of data.sources is dropped:{preparation.tally.explain()}")
