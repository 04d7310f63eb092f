"""One round: from its sealed calls to a drafter that is promoted, or to a reason why none is.

A round that was interrupted is run again from its start, and each step then finds its work done.
"""

import logging
import math
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash.config import Config
from dflash.corpus.ledger import record_name
from dflash.errors import UserError
from dflash.follow import service
from dflash.follow.replay import keep_documents, sample_older
from dflash.follow.scores import (
    ASKED,
    Change,
    Job,
    Judged,
    acceptance_length,
    compare,
    why_not_train,
)
from dflash.follow.state import Round
from dflash.follow.workbench import Diverged, Workbench
from dflash.planning.hashes import short_hash
from dflash.planning.paths import SAVED
from dflash.planning.privacy import closed_files, is_private
from dflash.planning.records import EvaluateRecord
from dflash.system.files import read_json, remove

log = logging.getLogger("dflash")

HELD_OUT, CALLS_FOR_EACH = 256, 8  # sessions, unless the config says; and at most one in so many
OLDER_ROUNDS = 16  # whose held-out calls are judged again
LR_SHARE = 0.5
REFRESH_SHARE = 0.1  # of the stored calls, that a changed target answers at least


class NotPromoted(UserError):
    """The end of a round whose drafter was better, and whose follow.on_promote failed."""


@dataclass
class RoundRun:
    bench: Workbench
    config: Config
    record: Round

    def __post_init__(self) -> None:
        self.home, self.state, self.number = self.bench.home, self.bench.state, self.record.number
        self.text, current = self.home.text(self.number), service.in_service(self.home)
        # It may have been killed after the switch.
        self.start = service.replaced_by(self.home, current) if current == self.number else current

    def run(self) -> bool:
        """Fill in the record. False if a rollback came between, so that it must run again."""
        record, folder = self.record, self.home.round(self.number)
        if folder.exists() and service.replaced_by(self.home, self.number) != self.start:
            remove(folder)
        if not (folder.exists() or self._make_a_better_drafter()):
            return True
        with service.changing(self.home):
            if service.in_service(self.home) not in (self.start, self.number):
                return False
            try:
                command = self.config.follow.on_promote
                service.put_in_service(self.home, self.number, self.start, command)
            except UserError as error:
                record.reason += f" But {error}"
                again = f"dflash-workflow rollback {self.home.name} --to {self.number}"
                raise NotPromoted(f"{error} When it is mended, run `{again}`.") from None
        record.promoted = True
        self._spend()
        return True

    def _make_a_better_drafter(self) -> bool:
        """Train, if that may pay, and store the drafter if it is clearly better."""
        record = self.record
        judged, start = self._judge_the_start()
        waiting = sum(self.state.texts[number].calls for number in self.sources)
        if earlier := waiting - record.calls:
            log.info("The round also takes %d calls of earlier ones.", earlier)
        if not judged.sessions:
            record.reason = "No new session could be held out, so there is nothing to judge by."
            return False
        if reason := why_not_train(self.state.rounds, record, judged.new.get(start, []), waiting):
            record.reason = reason
            return False

        record.replies = "keep" if judged.are_own_replies else "generate"
        log.info("%s", judged.of_replies)
        settings, older = self._settings(record.replies), self._older_text(waiting)
        settings["data"]["documents"] = str(older) if older.exists() else ""
        try:
            experiment = self.bench.run("export", settings)
        except Diverged as error:
            record.reason = str(error)
            self._spend()
            return False
        with closed_files(is_private(experiment)):
            documents = keep_documents(experiment.paths, older, self.text)
        text = self.state.texts[self.number]
        text.documents, text.target = documents, record.target
        text.oldest = min(self.state.texts[number].oldest or math.inf for number in self.sources)

        record.weights = record_name(experiment.paths.drafter)
        self.state.leftovers.append(f"ledger/{record.weights}")
        judged = self.bench.judge(self._job({record.weights: experiment.paths.drafter}))
        new, old = (
            Change.between(one.get(start), one[record.weights])
            for one in (judged.new, judged.older)
        )
        record.after = acceptance_length(judged.new[record.weights])
        record.older_after = acceptance_length(judged.older[record.weights])
        record.is_flat = not (new.is_better or new.is_worse or old.is_worse)
        is_better, record.reason = compare(new, old)
        if is_better and not start:
            record.reason = (
                f"It is the first, with an acceptance length of {record.after or 1:.2f}."
            )
        if is_better and self._report(settings):
            self.bench.save()
            service.store(self.home, self.number, self.home.workbench, self.start)
            return True
        self._spend()
        return False

    def _judge_the_start(self) -> tuple[Judged, str]:
        """Score the drafter in service and the first one. Gives the former's name in the scores."""
        settings = self._settings("generate")
        settings["evaluate"]["sources"] = ["bundled"]  # or it would stop if nothing is held out
        experiment = self.bench.run("prepare", settings)
        number = service.first_round(self.home, self.state)
        first = [] if number is None else [self.home.round(number) / "drafter"]
        folders = [experiment.init_folder, *first] if experiment.init_folder else []
        names = [record_name(folder) for folder in folders] or [""]
        judged = self.bench.judge(self._job(dict(zip(names, folders, strict=False))))
        self.record.before = acceptance_length(judged.new.get(names[0]))
        self.record.first = acceptance_length(judged.new.get(names[-1]))
        self.record.older_before = acceptance_length(judged.older.get(names[0]))
        return judged, names[0]

    def _report(self, settings: dict[str, Any]) -> bool:
        """Run the rest of the workflow, and give whether it found the drafter sound.

        A server is tuned again only if its settings have changed. Otherwise nothing is timed, and
        the report is of the logged replies, if those are kept.
        """
        rounds = {one.number: one for one in self.state.rounds}
        is_tuned = self.start in rounds and rounds[self.start].serving == self.record.serving
        unbenched = {"bench": {"engine": "none", "url": "", "plain_url": ""}}
        is_skipped = is_tuned or self.config.bench.url
        cheap = {"replies": self.record.replies, "timed_prompts": 0}
        judging = settings["evaluate"] | (cheap if is_tuned else {"replies": "generate"})
        settings = settings | {"evaluate": judging}
        paths = self.bench.run("all", settings | (unbenched if is_skipped else {})).paths
        if is_tuned:
            shutil.copy(self.home.path / "serve.yaml", paths.serve_file)
        decision = read_json(paths.home / "summary.json")["decision"]
        self.record.verdict = "" if decision["deploy"] is None else decision["headline"]
        if EvaluateRecord.read(paths).lossless is False:
            self.record.reason += " But our engine's text with it is not the target's."
            return False
        return True

    @cached_property
    def sources(self) -> list[int]:
        """The rounds whose calls this one takes: those not yet spent, and more for a new target."""
        texts = {number: text for number, text in sorted(self.state.texts.items()) if text.calls}
        taken = [number for number, text in texts.items() if not text.is_spent]
        if self.state.rounds and self.state.rounds[-1].target != self.record.target:
            stored = sum(text.calls for text in texts.values())
            wanted = max(self.config.follow.min_calls, REFRESH_SHARE * stored)
            for number in sorted(texts.keys() - {*taken}, reverse=True):
                taken += [number] * (sum(texts[one].calls for one in taken) < wanted)
        return sorted(taken)

    def _settings(self, replies: str) -> dict[str, Any]:
        """What the round lays over the user's config."""
        config, calls = self.config, sum(self.state.texts[n].calls for n in self.sources)
        files: list[Any] = [str(self.home.calls(number)) for number in self.sources]
        settings: dict[str, Any] = {
            "data": {"sources": files, "replies": replies, "since": "", "max_dropped_fraction": 1},
            "evaluate": {
                "held_out": min(config.evaluate.held_out or HELD_OUT, -(-calls // CALLS_FOR_EACH)),
                "show_own_prompts": False,
            },
        }
        if self.start is None:
            files += [one.model_dump() for one in config.data.sources if not isinstance(one, str)]
            return settings
        share = LR_SHARE if config.train.lr_share == "auto" else config.train.lr_share
        settings["data"]["self_prompts"] = 0
        settings["drafter"] = {"init": str(self.home.round(self.start) / "drafter")}
        return settings | {"train": {"epochs": config.follow.epochs, "lr_share": share}}

    def _older_text(self, calls: int) -> Path:
        """The file of older documents to train on. It is not there if there are none."""
        wanted = self.config.follow.old_share * calls
        path = self.text / f"older-{short_hash(self.record.target, wanted)}.arrow"
        if not path.exists():
            sample_older(self.home, self.state, self.record.target, wanted, path)
        return path

    def _job(self, drafters: dict[str, Path]) -> Job:
        alike = (one.number for one in self.state.rounds if one.target == self.record.target)
        older = [path for path in map(self.home.text, alike) if (path / ASKED).exists()]
        asked = self.config.model_dump(include={"data", "evaluate", "dtype"})
        key = short_hash(self.record.target, asked, self.start, list(map(str, older)))
        return Job(
            experiment=self.home.workbench / SAVED,
            text=self.text,
            older=older[:: -(-len(older) // OLDER_ROUNDS) or 1],
            drafters=drafters,
            result=self.text / f"judged-{key}.json",
        )

    def _spend(self) -> None:
        for number in self.sources:
            self.state.texts[number].is_spent = True
