"""The replies that a report shows, cut where each verify step began."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

from dflash.data.hub import list_split
from dflash.data.reader import Tally
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.planning.experiment import Experiment
from dflash.planning.records import Commit, Sample
from dflash.planning.seals import as_they_are
from dflash.sources import find_sources
from dflash.tokens.prompts import Prompt, PromptReader
from dflash.tokens.template import Template

SAMPLES = 2  # of each data set
SHOWN_CHARACTERS = 600  # of a prompt


def choose_samples(
    experiment: Experiment,
    template: Template,
    answered: Mapping[str, list[tuple[Prompt, Reply]]],  # by data set
    decoder: SpeculativeDecoder,
) -> list[Sample]:
    """The samples for a report.

    A report gets forwarded, so they are the bundled ones, unless evaluate.show_own_prompts is set.
    """
    config, shown, unanswered = experiment.config, answered, dict[str, Prompt]()
    if not config.evaluate.show_own_prompts:
        as_bundled, shown = config.changed(data={"columns": {}, "roles": {}}), {}
        reader = PromptReader(as_bundled, template, experiment.target_shape.max_positions)
        for source in find_sources("evaluate.sources", ["bundled"], list_split):
            if source.paths in (one.paths for one in experiment.evaluation_sources):
                shown[source.name] = answered[source.name]
            elif prompts := reader.of_files(as_they_are([source]), Tally(quiet=True)):
                unanswered[source.name] = prompts[0]
    replies = decoder.decode([Request.of(prompt) for prompt in unanswered.values()])
    chosen = [(name, *one) for name, own in shown.items() for one in own[:SAMPLES]]
    chosen += zip(unanswered, unanswered.values(), replies, strict=True)
    return [_sample(template, *one) for one in chosen]


def _sample(template: Template, dataset: str, prompt: Prompt, reply: Reply) -> Sample:
    counts, text = [1, *reply.commits], template.decode(reply.tokens)
    ends = [len(template.settled(reply.tokens[:end])) for end in accumulate(counts[:-1])]
    spans = pairwise([0, *accumulate(ends, max), len(text)])
    return Sample(
        dataset=dataset,
        prompt=prompt.text[:SHOWN_CHARACTERS] + "…" * (len(prompt.text) > SHOWN_CHARACTERS),
        blocks=[Commit(text=text[a:b], tokens=n) for (a, b), n in zip(spans, counts, strict=True)],
    )
