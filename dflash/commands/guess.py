"""How much text an experiment will have, and how much of it earlier runs can lend.

A sample of the data goes through prepare, and its conversations are played with made-up replies.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from dflash.corpus.held_out import history_of
from dflash.corpus.openers import replies_each
from dflash.corpus.reuse import EarlierText
from dflash.data.images import ImageReader
from dflash.data.reader import Tally
from dflash.errors import Damaged, UserError
from dflash.planning.budget import Supply
from dflash.planning.cost import Text, mean_reply
from dflash.planning.experiment import Experiment
from dflash.planning.origins import reusable_caches
from dflash.planning.records import CaptureRecord, GenerateRecord
from dflash.planning.seals import as_they_are
from dflash.reporting.data import unread_advice
from dflash.sources import model_folder
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.excerpts import kept_tokens
from dflash.tokens.preparation import Preparation, check_dropped
from dflash.tokens.sampling import from_json
from dflash.tokens.shards import SHARD_DOCUMENTS, Corpus, Document, reply_bounds
from dflash.tokens.sharing import unshared_tokens
from dflash.tokens.template import Template

SAMPLED = 1024  # examples
FRAMING = 30  # tokens of a template around a prompt
NO_TEXT = "There is no text to train on. Check data.sources."


@dataclass
class Guess:
    text: Text
    tally: Tally = field(default_factory=Tally)
    left_out: dict[str, int] = field(default_factory=dict)
    refusal: str = ""  # why prepare would stop


def guess_text(experiment: Experiment, context: int, images: bool = False) -> Guess:
    """Guess the corpus, for a target that reads `context` tokens, and perhaps `images`."""
    config, paths = experiment.config, experiment.paths
    if generated := GenerateRecord.load(paths.record("generate")):
        with suppress(Damaged):  # its shards may have been deleted since
            corpus = Corpus(paths.folder("generate"), generated.shards)
            step = max(1, generated.conversations // SAMPLED)
            spread = [corpus[index] for index in range(0, generated.conversations, step)]
            captured = CaptureRecord.load(paths.record("capture"))
            stored = float(captured is not None and captured.mode == "cached")
            sized = replace(_size(spread, config.window, stored), written=0.0, reused_replies=0.0)
            return Guess(sized.scaled(generated.tokens / sized.tokens))

    earlier = _earlier_text(experiment, context)
    guess = _of_sources(experiment, earlier, images)
    guess.text += _of_own_prompts(earlier)
    if not any(any(one.glob("shard-*.arrow")) for one in reusable_caches(experiment, "capture")):
        guess.text = replace(guess.text, reused_states=0.0)
    return guess


def guess_supply(experiment: Experiment, context: int, images: bool) -> Supply:
    """Guess all the text that an experiment could have, as if none were written yet."""
    earlier = _earlier_text(experiment := experiment.changed(data={"share": 1.0}), context)
    guess = _of_sources(experiment, earlier, images, reuses=False)
    own_prompt = _of_own_prompt(earlier).scaled(bool(earlier.data.self_prompts))
    if guess.refusal or not (guess.text.kept or own_prompt.kept):
        raise UserError(guess.refusal or NO_TEXT)
    return Supply(guess.text, own_prompt)


def _earlier_text(experiment: Experiment, context: int) -> EarlierText:
    settings = experiment.config.target
    folder = model_folder(settings.model, experiment.revision, weights=False)
    return EarlierText(
        experiment, experiment.config.data_for(context), Template.load(folder, settings)
    )


def _of_sources(
    experiment: Experiment, earlier: EarlierText, images: bool, reuses: bool = True
) -> Guess:
    """Guess the text of data.sources. States are taken to be stored for the replies that are."""
    if not experiment.sources:
        return Guess(Text())
    data, files, history = earlier.data, as_they_are(experiment.sources), history_of(experiment)
    reader = ImageReader(data) if images else None
    sample = Preparation(
        files, data, earlier.template, history, experiment.since, quiet=True, images=reader
    )
    if size := experiment.config.evaluate.held_out:
        sample.hold_out(size)
    count = min(len(sample.chosen), data.max_rows or len(sample.chosen))
    every = max(1, int(count * data.share) // SAMPLED)
    documents = [document for shard in sample.shards(every) for document in shard]

    left_out, answered = sample.left_out, 0.0
    if data.replies == "generate" and documents:
        answered = float(
            np.mean([reuses and _is_answered(earlier, opening) for opening in documents])
        )
        dialogues = [_played(earlier, opening) for opening in documents]
        documents = [document for dialogue in dialogues for document in dialogue.documents]
        left_out |= sum((dialogue.left_out for dialogue in dialogues), Counter[str]())
    text = _size(documents, experiment.config.window, answered).scaled(every)
    text = text if data.replies == "generate" else replace(text, written=0.0)
    counts = {reason: every * count for reason, count in left_out.items()}
    return Guess(text, sample.tally, counts, _refusal(sample))


def _refusal(sample: Preparation) -> str:
    try:
        check_dropped(sample.tally, sample.data)
    except UserError as error:
        return str(error)
    unread = sample.parser.columns.unread
    return f"A column was not read: {unread_advice(unread)}" if unread else ""


def _is_answered(earlier: EarlierText, opening: Document) -> bool:
    stated = from_json(opening.sampling)
    room = earlier.room(opening.tokens, stated)
    return bool(earlier.reply(opening.tokens, earlier.rules.sampling(stated), room))


def _played(earlier: EarlierText, opening: Document) -> Dialogue:
    """A conversation with made-up replies of the usual length, which end as the target's would."""
    template, dialogue = earlier.template, Dialogue(earlier.template, opening, earlier.data.longest)
    closing = template.encode(template.thought.end + " a") if template.thought else []
    while dialogue.open:
        room = earlier.room(dialogue.document.tokens, dialogue.stated)
        length = round(mean_reply(earlier.rules.limit(dialogue.stated)))
        ending = closing * template.may_think(dialogue.conversation) if dialogue.turns else []
        words = template.encode(" the")[-1:] * length + ending + template.end_of_reply
        dialogue.answer(words[-length:][:room])
    return dialogue


def _size(documents: list[Document], window: int, answered: float) -> Text:
    tokens = [document.tokens for document in documents]
    replies = [bounds for document in documents for bounds in reply_bounds(document)]
    written = sum(end - start for start, end in replies)
    kept = sum(kept_tokens(document, window) for document in documents)
    return Text(
        documents=len(documents),
        tokens=sum(map(len, tokens)),
        written=written,
        read=unshared_tokens(tokens),
        kept=kept,
        attended=sum(len(own) ** 2 / 2 for own in tokens),
        decoded=sum((end**2 - start**2) / 2 for start, end in replies),
        reused_replies=answered * written,
        reused_states=answered * kept,
    )


def _of_own_prompts(earlier: EarlierText) -> Text:
    count, found, each = earlier.data.own_prompts, 0, _of_own_prompt(earlier)
    for shard, first in enumerate(range(0, count, SHARD_DOCUMENTS)):
        found += earlier.own_documents(shard, min(SHARD_DOCUMENTS, count - first))[1]
    reused = each.scaled(found)
    return replace(each.scaled(count), reused_replies=reused.written, reused_states=reused.kept)


def _of_own_prompt(earlier: EarlierText) -> Text:
    data = earlier.data
    replies = replies_each(data.openers) * mean_reply(earlier.rules.limit({}))
    written = min(0.6 * data.self_prompt_tokens + replies, data.longest)
    length = written + FRAMING
    return Text(1, length, written, length, length, length**2 / 2, 0.7 * length * written)
