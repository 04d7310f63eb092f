"""A round's look at its new calls: who wrote their replies, and how well drafters draft them.

    python -m dflash.follow.judge JOB

It is a process of its own, so that the devices are free again when training starts.
"""

import heapq
import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dflash.catalog.engines import BUILTIN
from dflash.corpus.held_out import read_held_out
from dflash.corpus.ledger import TRAINED, Trained, trained_by
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import Unusable
from dflash.engines.builtin import load_target
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError, explain
from dflash.follow.scores import ASKED, Job, Judged, Samples
from dflash.formats.weights import load_drafter
from dflash.measure.counters import answer_on_vllm
from dflash.measure.forcing import teacher_forced
from dflash.measure.workload import shuffled_sessions, to_decoded, to_request
from dflash.planning.experiment import Experiment
from dflash.planning.privacy import closed_files, is_private
from dflash.planning.records import Decoded, Replies
from dflash.stage import leave, lock_folder
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.files import write_text
from dflash.system.progress import Bar, start_log
from dflash.target.agreement import excess_surprise
from dflash.target.model import Target
from dflash.tokens.documents import to_documents
from dflash.tokens.prompts import PromptReader
from dflash.tokens.sampling import from_json
from dflash.tokens.template import Template

CHECKED = 32  # calls
LEAST_ANSWERED = 0.9  # of those, that must have a reply to keep
COUNTED_GROUPS = 16  # of sessions, where a server gives only sums

Sessions = list[list[Decoded]]


class Judge:
    def __init__(self, job: Job) -> None:
        self.job, self.experiment = job, Experiment.model_validate_json(job.experiment.read_bytes())
        self.template = Template.load(self.experiment.target_folder, self.experiment.config.target)
        self.has_target = self.experiment.engines.evaluate == BUILTIN

    @cached_property
    def target(self) -> Target:
        return load_target(self.experiment, open_device(self.experiment.gpus > 0, machine.cores()))

    def surprise(self) -> float | None:
        """How unlikely the logged replies are, beside the target's own. None if that is unknown."""
        data = self.experiment.data.model_copy(update={"replies": "keep"})
        parser, draws = ConversationParser(data.columns, data.roles), random.Random(0)
        tally, sample = Tally(quiet=True), list[tuple[float, Conversation]]()
        for source in self.experiment.sources if self.has_target else ():
            with suppress(UserError):  # it has no replies
                calls = read_conversations(Path(source.paths[0]), lambda one: one, tally, parser)
                drawn = itertools.chain(sample, ((draws.random(), one) for one in calls))
                sample = heapq.nsmallest(CHECKED, drawn, key=lambda pair: pair[0])
        excess, tokens, answered = 0.0, 0, 0
        for _, conversation in sample:
            with suppress(Unusable):
                document = to_documents(self.template, data, conversation)[-1]
                sampling = self.template.rules(data).sampling(from_json(document.sampling))
                answered += 1
                if not sampling.schema:
                    own, count = excess_surprise(self.target, document, sampling)
                    excess, tokens = excess + own, tokens + count
        is_usable = tokens and answered / len(sample) * tally.kept >= LEAST_ANSWERED * tally.read
        return excess / tokens if is_usable else None

    def ask(self, are_own_replies: bool) -> None:
        """Store the new held-out calls, without those that any of these drafters will know."""
        experiment = self.experiment
        trained = Trained.read(experiment.paths.folder("prepare") / TRAINED) or Trained()
        for drafter in self.job.drafters.values():
            trained |= trained_by(drafter)
        known = trained.exchanges, trained.prompts, trained.openings
        context = experiment.target_shape.max_positions
        given = experiment.config, self.template, context, *known
        reader = PromptReader(*given, keeps=are_own_replies)
        calls = [
            to_decoded(Request.of(one), [*one.logged], one.follows)
            for session in read_held_out(experiment, self.template)
            for one in reader.of_session(session, Tally(quiet=True))
        ]
        asked = Replies(stop_tokens=sorted(self.template.stop_tokens), datasets={"new": calls})
        write_text(self.job.text / ASKED, asked.model_dump_json())

    @cached_property
    def sessions(self) -> tuple[Sessions, Sessions]:
        """The new held-out sessions, and about as many from the earlier rounds, in equal parts."""
        each = -(-self.experiment.config.evaluate.held_out // max(1, len(self.job.older)))
        older = [one for folder in self.job.older for one in self._sessions(folder)[:each]]
        return self._sessions(self.job.text), older

    def scores(self, drafters: list[Path]) -> list[tuple[Samples, Samples]]:
        """Each drafter's samples, of the new sessions and of the older ones."""
        if not self.has_target:
            return [self._on_vllm(folder) for folder in drafters]
        (new, older), target = self.sessions, self.target
        loaded = [load_drafter(folder, target.device, target.dtype) for folder in drafters]
        texts = [(call.prompt, call.reply) for session in (*new, *older) for call in session]
        with Bar("judge", len(texts), "call") as bar:
            forced = teacher_forced(target, loaded, texts, bar.advance)

        def samples(replies: Iterator[Reply], sessions: Sessions) -> Samples:
            commits = ([n for _ in own for n in next(replies).commits] for own in sessions)
            return [(sum(own), len(own)) for own in commits]

        return [(samples(own, new), samples(own, older)) for own in map(iter, forced)]

    def _on_vllm(self, drafter: Path) -> tuple[Samples, Samples]:
        groups = [
            [self._requests([*itertools.chain(*own[n::COUNTED_GROUPS])]) for n in range(count)]
            for own in self.sessions
            for count in [min(len(own), COUNTED_GROUPS)]
        ]
        stops = self.template.stop_tokens
        answered = answer_on_vllm(self.experiment, stops, [*groups[0], *groups[1]], drafter)
        counted = (one.counters for one in answered)
        samples: Samples = [(one.verify_steps + one.accepted, one.verify_steps) for one in counted]
        return samples[: len(groups[0])], samples[len(groups[0]) :]

    def _sessions(self, folder: Path) -> Sessions:
        """A round's held-out sessions. The target writes the replies that they lack, once."""
        asked = Replies.model_validate_json((folder / ASKED).read_bytes())
        calls = asked.datasets["new"]
        if self.has_target and (lacking := [n for n, call in enumerate(calls) if not call.reply]):
            with Bar("judge", None, "token") as bar:
                decoder = SpeculativeDecoder(self.target, on_step=bar.advance)
                replies = decoder.decode(self._requests([calls[n] for n in lacking]))
            for index, reply in zip(lacking, replies, strict=True):
                calls[index] = calls[index]._replace(reply=reply.tokens)
            write_text(folder / ASKED, asked.model_dump_json())
        return shuffled_sessions(calls)

    def _requests(self, calls: list[Decoded]) -> list[Request]:
        stops = frozenset(self.template.stop_tokens)
        return [replace(to_request(one, stops), seed=(n,)) for n, one in enumerate(calls)]


def judge(job: Job) -> None:
    """Score the job's drafters that its result lacks, and store that."""
    work = Judge(job)
    start_log("judge", work.experiment.paths.log("judge"))
    with closed_files(is_private(work.experiment)):
        if not (judged := Judged.read(job.result)):
            judged = Judged(surprise=work.surprise(), sessions=0)
            work.ask(judged.are_own_replies)
            judged.sessions = len(work.sessions[0])
        wanted = {name: path for name, path in job.drafters.items() if name not in judged.new}
        if wanted and judged.sessions:
            for name, scores in zip(wanted, work.scores([*wanted.values()]), strict=True):
                judged.new[name], judged.older[name] = scores
        write_text(job.result, judged.model_dump_json())


def main() -> None:
    with lock_folder():
        judge(Job.model_validate_json(sys.argv[1]))
    leave()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        if not (message := explain(error, "evaluate")):
            raise
        sys.exit(f"Error: {message}")
