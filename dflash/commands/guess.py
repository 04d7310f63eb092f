"""How much text an experiment will have, and how much of it earlier runs can lend."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dflash.corpus.reuse import EarlierText
from dflash.data.conversations import ConversationParser
from dflash.data.files import read_examples
from dflash.data.reader import Tally, read_conversations
from dflash.planning.cost import Text, mean_reply
from dflash.planning.experiment import Experiment
from dflash.planning.origins import reusable_caches
from dflash.planning.records import GenerateRecord
from dflash.sources import Source, model_folder
from dflash.tokens.documents import to_documents
from dflash.tokens.preparation import Preparation
from dflash.tokens.shards import SHARD_DOCUMENTS
from dflash.tokens.template import Template

SAMPLED = 200  # examples


def guess_text(experiment: Experiment) -> Text:
    data = experiment.config.data
    if generated := GenerateRecord.load(experiment.paths.record("generate")):
        return Text(generated.conversations, generated.tokens, 0)
    reply, documents, given, replies = mean_reply(data.max_new_tokens), 0.0, 0.0, 0.0
    if experiment.sources:
        template = _template(experiment)
        for source in experiment.sources:
            kept, tokens, turns = _sample(experiment, template, source)
            documents, given, replies = documents + kept, given + tokens, replies + turns
    share = data.share * (min(1, data.max_rows / documents) if data.max_rows and documents else 1)
    given, written = share * given, share * replies * reply * (data.replies == "generate")
    written = min(written, max(0, share * documents * data.max_length - given))
    own = data.own_prompts * min(0.6 * data.self_prompt_tokens + reply, data.max_length)
    framing = 30 * data.own_prompts  # a template's tokens around a prompt
    return Text(
        share * documents + data.own_prompts, given + written + own + framing, written + own
    )


def _sample(experiment: Experiment, template: Template, source: Source) -> Iterator[float]:
    """Estimate a source's numbers of conversations, tokens and replies, from its first examples."""
    data, path, tally = experiment.config.data, next(source.files()), Tally(quiet=True)
    parser = ConversationParser(data.columns, data.roles, data.replies == "keep")

    def sizes(conversation: Any) -> tuple[int, int, int]:
        documents = to_documents(template, data, conversation)
        return 1, sum(len(one.tokens) for one in documents), len(conversation.reply_turns())

    found = list(itertools.islice(read_conversations(path, sizes, tally, parser), SAMPLED))
    examples = max(tally.read, sum(1 for _ in read_examples(path, parser.columns.names)))
    scale = len(source.paths) * examples / tally.read
    return (scale * sum(one[index] for one in found) for index in range(3))


def with_reuse(experiment: Experiment, text: Text) -> Text:
    """The corpus estimate, with the shares of replies and states that other caches hold.

    States are taken to be stored for those replies that are, if any cache holds such states.
    """
    data = experiment.config.data
    if not (text.written and reusable_caches(experiment, "generate")):
        return text
    earlier = EarlierText(experiment, _template(experiment))
    asked = (text.documents - data.own_prompts) * (data.replies == "generate")
    found = asked * _share_answered(experiment, earlier) if asked else 0.0
    for shard, first in enumerate(range(0, data.own_prompts, SHARD_DOCUMENTS)):
        found += earlier.own_documents(shard, min(SHARD_DOCUMENTS, data.own_prompts - first))[1]
    has_states = any(
        any(one.glob("shard-*.arrow")) for one in reusable_caches(experiment, "capture")
    )
    return replace(
        text,
        reused_replies=found / (asked + data.own_prompts),
        reused_states=has_states * found / text.documents,
    )


def _share_answered(experiment: Experiment, earlier: EarlierText) -> float:
    """The share of prompts that have a stored reply, in a random sample.

    It is random since new rows may be anywhere, and is part of the sample of data.max_rows.
    """
    config, rows = experiment.config, round(SAMPLED / experiment.config.data.share)
    data = config.changed(data={"max_rows": min(rows, config.data.max_rows or rows)}).data
    sample = Preparation(experiment.sources, data, earlier.template, config.evaluate.held_out)
    sample.tally.quiet = True
    prompts = [document.tokens for shard in sample.shards() for document in shard]
    found = sum(bool(earlier.reply(prompt)) for prompt in prompts)
    return found / max(len(prompts), 1)


def _template(experiment: Experiment) -> Template:
    settings = experiment.config.target
    return Template.load(model_folder(settings.model, experiment.revision, weights=False), settings)
