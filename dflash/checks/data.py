"""Checks of the data files, and of their images."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress

from dflash.data.conversations import ConversationParser
from dflash.data.images import IMAGE_FAULTS, REMOTE, ImageReader
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import MEDIA
from dflash.errors import UserError
from dflash.planning.engines import Engines
from dflash.planning.experiment import Experiment
from dflash.planning.records import PrepareRecord
from dflash.planning.seals import as_they_are, first_files
from dflash.target.spec import TargetShape
from dflash.tokens.template import Template

log = logging.getLogger("dflash")


def file_problems(experiment: Experiment, images: bool) -> Iterator[str]:
    """Read each source's first example, so that a bad file does not show only after training."""
    data = experiment.config.data
    for sources in experiment.sources, experiment.evaluation_sources:
        keeps = sources is experiment.sources and data.replies == "keep"
        reader = ImageReader(data) if images and data.images else None
        parser = ConversationParser(data.columns, data.roles, keeps, reader)
        for path, _ in first_files(sources):
            try:
                with closing(read_conversations(path, id, Tally(quiet=True), parser)) as examples:
                    next(examples, None)
            except UserError as error:
                yield str(error)
        if sources and all(one.seal and not one.seal.size for one in sources):
            yield f"{sources[0].paths[0]} holds no conversation: it is empty."


def has_images(experiment: Experiment, shape: TargetShape) -> bool:
    """Whether the target reads images, and the data has any. It reads up to the first."""
    data, tally = experiment.config.data, Tally(quiet=True)
    parser = ConversationParser(data.columns, data.roles, False, ImageReader(data))
    sources = [*experiment.sources, *experiment.evaluation_sources]
    for path, _ in as_they_are(sources) if shape.reads_images and data.images else ():
        with suppress(UserError):  # `file_problems` or prepare reports it
            if any(read_conversations(path, lambda one: bool(one.images), tally, parser)):
                return True
    return bool(tally.dropped.keys() & {*IMAGE_FAULTS} - {REMOTE})  # so that prepare says why


def image_problems(experiment: Experiment, engines: Engines, template: Template) -> Iterator[str]:
    """Those of the image processor, and of data that was prepared while other engines ran."""
    if engines.images:
        log.info("The data has images, which %s takes.", type(template.images.processor).__name__)
    prepared = PrepareRecord.load(experiment.paths.record("prepare"))
    if not prepared or "prepare" in experiment.forced:
        return
    if prepared.with_images and not engines.images:
        yield (
            "The data was prepared with its images, which only vLLM reads. Let it run the target, "
            "or set `data: {images: false}` to drop those calls."
        )
    elif engines.images and MEDIA in prepared.dropped and not prepared.with_images:
        log.warning("The data was prepared without its images. To train on them, add `-R prepare`.")
