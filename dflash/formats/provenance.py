"""provenance.json, beside an export's weights: the target it was trained for, and its score."""

from contextlib import suppress
from pathlib import Path

import xxhash
from pydantic import BaseModel
from safetensors import safe_open

from dflash.errors import check_version
from dflash.sources import weight_files
from dflash.system.files import read_json, write_text

VERSION = 1
NAME = "provenance.json"
CLEARLY = 0.97  # of another's acceptance length; above this, a difference is noise
SAMPLED_VALUES = 256  # of each tensor


class Provenance(BaseModel):
    version: int = VERSION
    target_fingerprint: str | None = None
    trained_context: int | None = None  # tokens: how far back training had it attend
    acceptance_length: float | None = None
    prompts_digest: str | None = None  # of the evaluation that gave that

    @classmethod
    def read(cls, folder: Path) -> "Provenance":
        """Read an export's provenance.

        It is empty for others' drafters, and the first release's.
        """
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = read_json(folder / NAME)
            check_version(folder / NAME, stored["version"], VERSION)
            return cls.model_validate(stored)
        return cls()

    def write(self, folder: Path) -> None:
        write_text(folder / NAME, self.model_dump_json(indent=2) + "\n")


def trained_context(folder: Path) -> int | None:
    """How far back an export was trained to attend, if that is known.

    Where its provenance does not say, the figures of the run that it lies in may.
    """
    if stated := Provenance.read(folder).trained_context:
        return stated
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = read_json(folder.parent / "summary.json")["config"]
        if folder.name == "drafter" and config["train"]["steps"] and not config["drafter"]["init"]:
            lengths = read_json(folder.parent / "data.json").get("lengths")
            return int(lengths["p95"] if lengths else config["data"]["max_length"])
    return None


def clearly_better(own: Provenance, folders: list[Path]) -> tuple[Path, float] | None:
    """The best export in `folders` and its score, if it clearly beat `own`.

    Only those measured on the same target and prompts count.
    """
    scores = {
        folder: other.acceptance_length or 0
        for folder, other in zip(folders, map(Provenance.read, folders), strict=True)
        if other.prompts_digest and other.prompts_digest == own.prompts_digest
        if other.target_fingerprint == own.target_fingerprint
    }
    best = max(scores.items(), key=lambda pair: pair[1], default=None)
    return best if best and (own.acceptance_length or 0) < CLEARLY * best[1] else None


def fingerprint(target: Path) -> str:
    """A hash of a few values of every weight of the target.

    It is the same in any folder or sharding, and changes if the target is tuned.
    """
    digests = {}
    for path in weight_files(target):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                stored = file.get_slice(name)
                values = stored[:1] if len(stored.get_shape()) > 1 else file.get_tensor(name)
                sample = values.flatten()[:SAMPLED_VALUES].bfloat16().float()
                digests[name] = xxhash.xxh3_64_hexdigest(sample.numpy().tobytes())
    return xxhash.xxh3_64_hexdigest(str(sorted(digests.items())).encode())
