"""Errors that are shown without a traceback."""

import errno
from pathlib import Path

STOPPED = "Stopped on request. Run the same command to go on."
LESS_MEMORY = {
    "warmup": ", or lower train.row_slots and train.row_tokens",
    "drafter": ", lower train.row_slots and train.row_tokens, or set train.recompute",
    "generate": ", lower data.max_new_tokens and data.max_length, or set server.url",
    "capture": ", lower data.max_length, or name fewer drafter.target_layers",
    "evaluate": ", or lower evaluate.max_new_tokens and evaluate.max_prompts",
}


class UserError(Exception):
    """An error that the user can mend. The message names the cause and the remedy."""


class HubFailure(UserError):
    """An error for a model or a data set that could not be fetched from the hub."""


class Damaged(UserError):
    """An error for a stored file that is missing, cut short or changed."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged ({cause}).")
        self.path, self.cause = path, cause


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {known}. "
            "Upgrade dflash-workflow."
        )


def hub_failure(what: str, revision: str, error: Exception) -> UserError:
    kinds = {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}
    if explain(error):
        return UserError(explain(error))
    if "HFValidationError" in kinds:
        return HubFailure(f"{what} is no id on the hub. Check the path or the name.")
    if "GatedRepoError" in kinds:
        advice = "It is gated: accept its terms on its page, and run `hf auth login`."
    elif "RevisionNotFoundError" in kinds:
        advice = "It has no such revision: name a branch, a tag or a commit that it has."
    elif "RepositoryNotFoundError" in kinds:
        advice = "Check the name. If it is private, run `hf auth login`."
    else:
        advice = "Check the name and the network. If it is gated or private, run `hf auth login`."
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return HubFailure(
        f"{what} did not come from the hub, at revision {revision} ({cause}). {advice}"
    )


def explain(error: BaseException, role: str = "") -> str | None:
    """The message for an error that the user can mend, or None for one that is our fault.

    `role` is what the process was doing: see LESS_MEMORY.
    """
    if isinstance(error, UserError):
        return str(error)
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if full or "No space left on device" in str(error):
        return (
            f"The disk is full ({error}). Free some space and run the same command again: "
            "finished shards and checkpoints are kept."
        )
    if getattr(error, "errno", None) == errno.EFBIG or "File too large" in str(error):
        return (
            f"A file is past the size that this shell or disk allows ({error}). Raise `ulimit -f`, "
            "or work on another disk. Finished shards and checkpoints are kept."
        )
    if isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
        return f"A file may not be used ({error}). Check its owner and its permissions."
    if type(error).__name__ == "OutOfMemoryError":
        return (
            f"The GPU ran out of memory ({'.'.join(str(error).split('.')[:2])}). End other "
            f"programs on it{LESS_MEMORY.get(role, '')}."
        )
    return None
