"""An evaluation's prompts by data set, each with what is found out about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dflash.engines.interface import Reply, Request
from dflash.sources import HELD_OUT
from dflash.tokens.prompts import Prompt


@dataclass
class PromptResult:
    """One evaluation prompt, with its reply, divergence margin and timing."""

    dataset: str
    prompt: Prompt
    request: Request
    reply: Reply = field(default=Reply([], []), init=False)
    is_compared: bool = False  # with plain decoding
    margin: float | None = None  # see scoring.divergence_margin
    timing: Sequence[float] = ()  # tokens and seconds: plain, and then with the drafter


class Groups(dict[str, list[PromptResult]]):
    @property
    def all(self) -> list[PromptResult]:
        return [result for group in self.values() for result in group]

    @property
    def lead(self) -> list[PromptResult]:
        """The prompts that stand for the user's traffic: those held out, if any are."""
        return self.get(HELD_OUT) or self.all


def requests_of(results: Sequence[PromptResult]) -> list[Request]:
    return [result.request for result in results]
