"""rounds.json, and the folders of a name that is followed.

results/<name>/rounds/<n>/    the results of a round that was promoted
results/<name>/current        a link to those in service; drafter/ and serve.yaml go through it
results/<name>/text/<n>/      a round's calls, documents and held-out prompts
results/<name>.next-round/    the experiment of the round that is under way
"""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from dflash.errors import UserError, check_version
from dflash.planning.paths import NEXT_ROUND, RESULTS, ROUNDS
from dflash.system.files import read_json, write_text

VERSION = 1


class Round(BaseModel):
    """A finished round. Its acceptance lengths are on its new held-out calls, unless they say."""

    number: int
    ended: str = ""  # in ISO 8601
    calls: int  # that were new
    seconds: float = 0.0
    before: float | None = None  # of the drafter that it started from
    after: float | None = None  # null if it did not train
    first: float | None = None  # of the first drafter, left alone
    older_before: float | None = None  # on earlier rounds' held-out calls
    older_after: float | None = None
    promoted: bool = False
    reason: str = ""
    replies: str = ""  # `keep` or `generate`, if it trained
    verdict: str = ""  # the headline of its own report
    # Hashes of what it ran under, and of what it made:
    target: str = ""
    training: str = ""
    serving: str = ""
    weights: str = ""
    is_flat: bool = False  # training made no clear difference

    def outcome(self, in_service: int | None) -> str:
        if self.promoted:
            return "promoted" + ", and rolled back" * (self.number > (in_service or 0))
        return "put in service by hand" if self.number == in_service else "not promoted"


class Text(BaseModel):
    """What is in a round's folder of text."""

    calls: int = 0
    size: int = 0  # bytes of its calls; any further ones are of a writer that was killed
    oldest: float | None = None  # the time of its first call, in seconds since 1970
    documents: int = 0  # that it trained on, without the older ones
    target: str = ""  # whose text those are
    is_spent: bool = False  # if not, the next round takes its calls too


class Mark(BaseModel):
    """How far a log has been read, under whichever name it now has."""

    head: str  # a hash of its start
    size: int = 0  # in bytes if it is JSONL, and otherwise in examples
    tail: str = ""  # a hash of what came last


class State(BaseModel):
    version: int = VERSION
    rounds: list[Round] = []
    pending: Round | None = None  # its calls are sealed, and it is not finished
    overlays: list[str] = []  # of the latest `follow`
    texts: dict[int, Text] = {}  # by round; that of the next gathers the new calls
    marks: list[Mark] = []  # the latest last
    stamps: dict[str, list[int]] = {}  # by path, of the logs that have nothing more
    leftovers: list[str] = []  # under results/cache/, that rounds have made

    @property
    def next_number(self) -> int:
        return len(self.rounds) + 1


@dataclass(frozen=True)
class Home:
    name: str

    @property
    def path(self) -> Path:
        return RESULTS / self.name

    @property
    def workbench(self) -> Path:
        return RESULTS / f"{self.name}{NEXT_ROUND}"

    @property
    def current(self) -> Path:
        return self.path / "current"

    @property
    def lock(self) -> Path:
        return self.path / "follow.lock"

    def round(self, number: int) -> Path:
        return self.path / "rounds" / str(number)

    def text(self, number: int) -> Path:
        return self.path / "text" / str(number)

    def calls(self, number: int) -> Path:
        return self.text(number) / "calls.jsonl"

    def stored_rounds(self) -> list[int]:
        found = (path.name for path in self.path.glob("rounds/*"))
        return sorted(map(int, filter(str.isdecimal, found)))

    def read(self) -> State:
        if not (path := self.path / ROUNDS).exists():
            return State()
        try:
            check_version(path, (stored := read_json(path))["version"], VERSION)
            return State.model_validate(stored)
        except (ValueError, LookupError, TypeError, ValidationError):
            raise UserError(
                f"{path} is damaged. Put it back from a copy, or follow under a new name with "
                f"`drafter: {{init: {self.path}/drafter}}`."
            ) from None

    def write(self, state: State) -> None:
        write_text(self.path / ROUNDS, state.model_dump_json(indent=2) + "\n")
