"""dflash-workflow push: upload an experiment's drafter to the hub."""

import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, metadata_load

from dflash.commands.folder import find_export
from dflash.errors import UserError
from dflash.formats.provenance import NAME
from dflash.planning.paths import TEMPLATE_FILE
from dflash.system.secrets import redact

FILES = ("config.json", "model.safetensors", NAME, TEMPLATE_FILE)
OF_A_DRAFTER = re.compile(
    r"drafter\.gguf|model[^/]*\.safetensors(\.index\.json)?|mask_embedding\.pt|chat_template\.jinja"
)


def push(name: str, repo: str, public: bool) -> None:
    home, api = find_export(name).parents[1], HfApi()
    paths = [*(home / "drafter" / file for file in FILES), home / "drafter.gguf"]
    card = (home / "drafter/README.md").read_text("utf-8")
    paths = [
        path
        for path in paths
        if path.exists() and (path.name != TEMPLATE_FILE or path.name in card)
    ]
    try:
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        held = api.model_info(repo)
        is_private, there = held.private, {file.rfilename for file in held.siblings or []}
        if not (public or is_private):
            raise UserError(f"{repo} exists, and is public. Add --public, or name another.")
        added = [CommitOperationAdd(path.name, path) for path in paths]
        added.append(CommitOperationAdd("README.md", _for_the_hub(card, home, repo).encode()))
        # A server would take these with the new weights, and a commit keeps what it does not name.
        stale = set(filter(OF_A_DRAFTER.fullmatch, there)) - {path.name for path in paths}
        deleted = map(CommitOperationDelete, sorted(stale))
        api.create_commit(repo, [*added, *deleted], commit_message=f"Upload {name}")
    except UserError:
        raise
    except Exception as error:  # the hub client passes on those of several libraries
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{name} did not go to {repo} ({redact(cause)}). Check the name and the network, and "
            "run `hf auth login` with a token that may write."
        ) from None
    address = f"{redact(api.endpoint)}/{repo}"
    print(f"{name} is at {address}, which is {'private' if is_private else 'public'}.")
    named = metadata_load(home / "drafter/README.md") or {}
    if missing := [key for key in ("base_model", "license") if key not in named]:
        print(f"Its card has no {' and no '.join(missing)}. Add what is missing on the hub.")


def _for_the_hub(card: str, home: Path, repo: str) -> str:
    """The card, with commands that name the repository in place of this folder."""
    template = f"{home}/drafter/{TEMPLATE_FILE}"
    fetch = f"    hf download {repo} {TEMPLATE_FILE} --local-dir .\n"
    card = re.sub(rf"(?m)^    .*{re.escape(template)}", lambda line: fetch + line[0], card)
    card = card.replace(template, TEMPLATE_FILE)
    card = re.sub(
        r"(?m)^    llama-server ",
        f"    hf download {repo} drafter.gguf --local-dir .\n\\g<0>",
        card,
    )
    card = re.sub(r"results/cache/gguf-\w+/", "", card).replace(
        f"{home}/drafter.gguf", "drafter.gguf"
    )
    return card.replace(f"{home}/drafter", repo)
