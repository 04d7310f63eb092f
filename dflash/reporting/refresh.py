"""What became of a warm start: whether its target has changed, and whether training helped."""

from dataclasses import dataclass

from dflash.planning.records import Difference, Records

TARGET = {
    True: "The target has changed",
    False: "The target is the same",
    None: "Its earlier target is not known",
}


@dataclass(frozen=True)
class Refresh:
    started_from: str
    revision: str
    target_changed: bool | None  # None if that drafter has no fingerprint of its target
    own_score: float | None  # as its own report gave it
    same_prompts: bool  # as that report had
    steps: int
    began_at: float
    ends_at: float
    is_worse: bool  # clearly, over the same prompts

    def __str__(self) -> str:
        target, own = TARGET[self.target_changed], ""
        if self.own_score and abs(self.own_score - self.began_at) >= 0.005:
            way = "down" if self.began_at < self.own_score else "up"
            where = "" if self.same_prompts else " on other prompts"
            own = f" {way} from {self.own_score:.2f}{where},"
        course = f"began at {self.began_at:.2f},{own} and ends at {self.ends_at:.2f}"
        if not self.steps:
            course = f"scores {self.began_at:.2f},{own}".rstrip(",")
        return f"Started from {self.started_from}, at {self.revision[:12]}. {target}; it {course}."


def refresh_of(records: Records) -> Refresh | None:
    start, scores = records.train.start, records.evaluate
    gain = scores.gain if records.train.steps else Difference(difference=0, interval=None)
    if not (start and gain and scores.acceptance_length):
        return None
    earlier, now = start.provenance, records.export.target_fingerprint
    return Refresh(
        started_from=start.name,
        revision=start.revision,
        target_changed=earlier.target_fingerprint != now if earlier.target_fingerprint else None,
        own_score=earlier.acceptance_length,
        same_prompts=earlier.prompts_digest == scores.prompts_digest,
        steps=records.train.steps,
        began_at=scores.acceptance_length - gain.difference,
        ends_at=scores.acceptance_length,
        is_worse=gain.sign < 0,
    )
