"""Finding a model's files, in a folder or on the hub."""

from pathlib import Path

from dflash.errors import UserError, hub_failure
from dflash.system.files import user_path

PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]


def is_local(model: str) -> bool:
    return user_path(model).is_dir()


def config_file(model: str, revision: str, key: str = "target.model") -> Path:
    """The model's config.json. On the hub, its folder is named after the commit."""
    if is_local(model):
        path = user_path(model) / "config.json"
        if not path.exists():
            raise UserError(
                f"{model} has no config.json. Set {key} to the folder that holds the model's "
                "config.json and weights, or to a hub id."
            )
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # the hub client passes on those of several libraries
        raise hub_failure(f"{key}: {model} is not a folder, and", revision, error) from None


def model_folder(model: str, revision: str, key: str = "target.model") -> Path:
    """The folder with the model's weights and tokenizer, downloaded if need be."""
    if is_local(model):
        return user_path(model)
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=PATTERNS, ignore_patterns="*/*"
        )
    except Exception as error:
        raise hub_failure(f"{key}: {model} is not a folder, and", revision, error) from None
    return Path(folder)
