"""dflash-workflow push: upload an experiment's drafter to the hub."""

import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, metadata_load

from dflash.commands.folder import find_export
from dflash.errors import UserError
from dflash.formats.provenance import NAME

FILES = ("config.json", "model.safetensors", NAME)


def push(name: str, repo: str, public: bool) -> None:
    home, api = find_export(name).parents[1], HfApi()
    paths = [*(home / "drafter" / file for file in FILES), home / "drafter.gguf"]
    try:
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(repo).private
        if not (public or is_private):
            raise UserError(f"{repo} exists, and is public. Add --public, or name another.")
        added = [CommitOperationAdd(path.name, path) for path in paths if path.exists()]
        added.append(CommitOperationAdd("README.md", _card(home, repo).encode()))
        api.create_commit(repo, added, commit_message=f"Upload {name}")
    except UserError:
        raise
    except Exception as error:  # the hub client passes on those of several libraries
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{name} did not go to {repo} ({cause}). Check the name and the network, and run "
            "`hf auth login` with a token that may write."
        ) from None
    print(f"{name} is at {api.endpoint}/{repo}, which is {'private' if is_private else 'public'}.")
    named = metadata_load(home / "drafter/README.md") or {}
    if missing := [key for key in ("base_model", "license") if key not in named]:
        print(f"Its card has no {' and no '.join(missing)}. Add what is missing on the hub.")


def _card(home: Path, repo: str) -> str:
    """Its commands name the repository in place of this folder."""
    card = (home / "drafter/README.md").read_text("utf-8")
    card = re.sub(
        r"(?m)^    llama-server ",
        f"    hf download {repo} drafter.gguf --local-dir .\n\\g<0>",
        card,
    )
    card = re.sub(r"results/cache/gguf-\w+/", "", card).replace(
        f"{home}/drafter.gguf", "drafter.gguf"
    )
    return card.replace(f"{home}/drafter", repo)
