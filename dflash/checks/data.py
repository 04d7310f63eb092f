"""Checks of the data files that need no more than the target's config."""

from collections.abc import Iterator
from contextlib import closing, suppress

from dflash.data.conversations import ConversationParser
from dflash.data.images import ImageReader
from dflash.data.reader import Tally, read_conversations
from dflash.errors import UserError
from dflash.planning.engines import Engines
from dflash.planning.experiment import Experiment
from dflash.planning.records import PrepareRecord
from dflash.planning.seals import as_they_are
from dflash.target.spec import TargetShape


def file_problems(experiment: Experiment, images: bool) -> Iterator[str]:
    """Read each source's first example, so that a bad file does not show only after training."""
    data = experiment.config.data
    for sources in experiment.sources, experiment.evaluation_sources:
        keeps = sources is experiment.sources and data.replies == "keep"
        reader = ImageReader(data.fetch_images) if images else None
        parser = ConversationParser(data.columns, data.roles, keeps, reader)
        firsts = [one.model_copy(update={"paths": one.paths[:1]}) for one in sources]
        for path, _ in as_they_are(firsts):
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
    parser = ConversationParser(data.columns, data.roles, False, ImageReader(data.fetch_images))
    sources = [*experiment.sources, *experiment.evaluation_sources] * shape.reads_images
    for path, _ in as_they_are(sources):
        with suppress(UserError):  # `file_problems` or prepare reports it
            if any(read_conversations(path, lambda one: bool(one.images), tally, parser)):
                return True
    return False


def prepared_image_problems(experiment: Experiment, engines: Engines) -> Iterator[str]:
    prepared = PrepareRecord.load(experiment.paths.record("prepare"))
    has_any = prepared and prepared.with_images and "prepare" not in experiment.forced
    if has_any and not engines.images:
        yield (
            "The data was prepared with its images, which only vLLM reads. Let it run the target, "
            "or add `-R prepare` to drop those calls."
        )
