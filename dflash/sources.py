"""Finding the models and data files that a config names, in folders or on the hub."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dflash.config import HubData
from dflash.errors import HubFailure, UserError, hub_failure
from dflash.system.files import read_json, user_path

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
LOADED = re.compile(  # by the model or its tokenizer, beside the weights and any code
    r"(generation_|tokenizer_)?config\.json|model\.safetensors\.index\.json|chat_template\.(jinja|json)"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|tekken)\.json|(merges|vocab)\.txt"
    r"|.*\.(model|tiktoken)"
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUANTIZATION_FILE = "hf_quant_config.json"  # where ModelOpt's builds say that they are quantized
MASK_EMBEDDING = "mask_embedding.pt"  # beside a drafter, it replaces the mask token's embedding
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SECOND_COPY = "consolidated*"  # of the weights, in Mistral's own layout

HELD_OUT = "held_out"  # the name, in the results, of the conversations of evaluate.held_out
BUNDLED = Path(__file__).parent / "prompts"
Listing = Callable[[HubData], dict[str, Any]]  # data.hub.list_split, or what is remembered of it


def is_local(model: str) -> bool:
    return user_path(model).is_dir()


def public_name(model: str) -> str:
    """A model's name for publishing: its hub id, or its folder's name without the path.

    An export goes by its experiment's name, and its round.
    """
    if not is_local(model):
        return model
    folder = user_path(model).absolute()
    if folder.parent.parent.name == "rounds":
        return f"{folder.parents[2].name}, round {folder.parent.name}"
    return folder.parent.name if folder.name.startswith("drafter") else folder.name


def split_revision(name: str) -> tuple[str, str]:
    """Split a folder, or a hub id with an optional @revision, into the model and its revision."""
    model, _, revision = (name, "", "") if is_local(name) else name.partition("@")
    return model, revision or "main"


def config_file(model: str, revision: str, key: str = "target.model") -> Path:
    """The model's config.json. On the hub, its folder is named after the commit."""
    if is_local(model):
        path = user_path(model) / "config.json"
        if not path.exists():
            raise UserError(
                adapter_problem(path.parent)
                or f"{model} has no config.json. Set {key} to the folder that holds the model's "
                "config.json and weights, or to a hub id."
            )
        return path
    path = _from_hub(model, "config.json", revision, key)
    with suppress(HubFailure):  # few models have one
        _from_hub(model, QUANTIZATION_FILE, path.parent.name, key)
    return path


def adapter_file(adapter: str, revision: str, name: str) -> Path:
    """The path of one of an adapter's files. On the hub, its folder is named after the commit."""
    if not is_local(adapter):
        return _from_hub(adapter, name, revision, "target.adapter")
    if not (path := user_path(adapter) / name).is_file():
        raise UserError(
            f"target.adapter: {adapter} has no {name}. Name the folder that peft's "
            "`save_pretrained` wrote, or a hub id."
        )
    return path


def adapter_files(adapter: str, revision: str) -> list[Path]:
    return [adapter_file(adapter, revision, name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]


def _from_hub(model: str, name: str, revision: str, key: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except Exception as error:  # the hub client passes on those of several libraries
        raise hub_failure(f"{key}: {model} is not a folder, and", revision, error) from None


def model_folder(
    model: str, revision: str, key: str = "target.model", weights: bool = True
) -> Path:
    """The folder with the model's weights and tokenizer, downloaded if need be."""
    if is_local(model):
        return user_path(model)
    from huggingface_hub import snapshot_download

    wanted, unwanted = (
        [*MODEL_FILES, MASK_EMBEDDING],
        ["*/*", SECOND_COPY, *([] if weights else ["*.safetensors"])],
    )
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
        # With config.json, since the client warns where nothing matches.
        snapshot_download(model, revision=revision, allow_patterns=[NAMED_TEMPLATES, "config.json"])
    except Exception as error:
        raise hub_failure(f"{key}: {model} is not a folder, and", revision, error) from None
    # With no network, the client gives whatever part of the model it has.
    files = weight_files(Path(folder)) if weights else []
    if weights and not (files and all(path.exists() for path in files)) and not _can_reach(model):
        raise HubFailure(
            f"{key}: the weights of {model} are not in this machine's cache, and the hub cannot be "
            f"reached. Where it can, run `hf download {model} --revision {revision}` with the same "
            "HF_HOME, or name a folder."
        )
    return Path(folder)


def _can_reach(model: str) -> bool:
    from huggingface_hub import model_info

    try:
        return bool(model_info(model))
    except Exception:  # as in config_file
        return False


def weight_files(folder: Path) -> list[Path]:
    """The weight files that transformers would load, whether they exist or not.

    Failing that, all the folder's safetensors files.
    """
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    try:
        return sorted({folder / name for name in read_json(index)["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{index} is damaged. Fetch it again.") from None


def loaded_files(folder: Path) -> list[Path]:
    """The files that decide what a model computes. Notes and training logs beside them do not."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    has_code = any(path.exists() and b'"auto_map"' in path.read_bytes() for path in configs)
    named = (path for path in folder.iterdir() if LOADED.fullmatch(path.name))
    found = {*named, *weight_files(folder), *(folder.glob("*.py") if has_code else [])}
    return sorted(path for path in found if path.is_file())


def adapter_problem(folder: Path) -> str | None:
    if not (found := sorted([*folder.glob(ADAPTER_CONFIG), *folder.glob("adapter_model.*")])):
        return None
    return (
        f"{folder} holds an adapter ({found[0].name}), which would not be applied. Keep it and "
        "its base in separate folders, and set `target: {model: BASE, adapter: ADAPTER}`."
    )


def template_text(setting: str) -> str:
    """target.chat_template, or the text of the file that it names."""
    if not setting or "{" in setting or not user_path(setting).is_file():
        return setting
    try:
        text = user_path(setting).read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if setting.endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"target.chat_template: {setting} cannot be read ({error!r:.200}). Name a Jinja file "
            "in UTF-8, or a JSON file with the key chat_template."
        ) from None


def plain_file_name(path: Path) -> str:
    return re.sub(r"\.(gz|zstd?)$", "", path.name)


class Seal(BaseModel):
    """The part of a local file that a run reads: see planning/seals.py."""

    size: int  # bytes, from its start
    digest: str
    lines: list[str]  # hashes of its first and its last line


class Source(BaseModel):
    """A data source: one file, or one split of a data set on the hub."""

    name: str  # in the results
    paths: list[str]
    hub: str = ""
    commit: str = ""
    seal: Seal | None = None

    def files(self) -> Iterator[Path]:
        """The source's files, as local paths. Each is downloaded only when its turn comes."""
        for path in self.paths:
            yield _download(self.hub, self.commit, path) if self.hub else Path(path)


def find_sources(key: str, listed: list[str | HubData], listing: Listing) -> list[Source]:
    found: dict[str, Source] = {}
    for entry in listed:
        if isinstance(entry, HubData):
            name = "-".join(filter(None, [entry.hub.split("/")[-1], entry.subset, entry.split]))
            found[str(entry)] = Source(name=name, hub=entry.hub, **listing(entry))
            continue
        for path in _files(key, entry):
            stem = Path(plain_file_name(path)).stem
            found.setdefault(str(path.resolve()), Source(name=stem, paths=[str(path)]))
    return list(found.values())


def bundled_names(sources: Sequence[str | HubData]) -> set[str]:
    """The names of the bundled data sets, if these evaluate.sources include them."""
    return {path.stem for path in BUNDLED.glob("*.jsonl") if "bundled" in sources}


def check_names(sources: list[Source], holds_out: bool = False) -> None:
    named = {HELD_OUT: Source(name=HELD_OUT, paths=["evaluate.held_out"])} if holds_out else {}
    for source in sources:
        if (other := named.setdefault(source.name, source)) is not source:
            raise UserError(
                f"evaluate.sources: {other.hub or other.paths[0]} and "
                f"{source.hub or source.paths[0]} would both be reported as {source.name}. "
                "Rename one of them."
            )


def _files(key: str, source: str) -> list[Path]:
    if (key, source) == ("evaluate.sources", "bundled"):
        return sorted(BUNDLED.glob("*.jsonl"))
    path = user_path(source)
    matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    found = sorted(Path(match) for match in matches if Path(match).is_file())
    if not found:
        raise UserError(
            f"{key}: no file matches {source}. Name files, or patterns such as data/*.jsonl; "
            f"relative ones start from {Path.cwd()}. For a data set on the hub, write "
            "{hub: owner/name, split: train}."
        )
    if unreadable := [path for path in found if not os.access(path, os.R_OK)]:
        raise UserError(f"{key}: {unreadable[0]} may not be read. Check its permissions.")
    return found


def _download(name: str, commit: str, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, path, repo_type="dataset", revision=commit))
    except Exception as error:
        raise hub_failure(f"The data set {name}", commit, error) from None
