"""Finding a model's files, in a folder or on the hub, and reading a target's shape."""

from dataclasses import dataclass
from pathlib import Path

from dflash.errors import UserError
from dflash.runtime.files import user_path

PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]


@dataclass(frozen=True)
class TargetShape:
    model_type: str
    layers: int
    layer_types: list[str]
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    tied_head: bool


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
        raise _unreachable(key, model, revision, error) from None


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
        raise _unreachable(key, model, revision, error) from None
    return Path(folder)


def read_shape(folder: Path) -> TargetShape:
    from transformers import AutoConfig

    try:
        outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = outer.get_text_config()
        heads = text.num_attention_heads
        return TargetShape(
            model_type=text.model_type,
            layers=text.num_hidden_layers,
            layer_types=sorted(set(getattr(text, "layer_types", None) or ["full_attention"])),
            hidden_size=text.hidden_size,
            intermediate_size=getattr(text, "intermediate_size", None) or 3 * text.hidden_size,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
            vocab_size=text.vocab_size,
            max_positions=text.max_position_embeddings,
            tied_head=any(getattr(c, "tie_word_embeddings", False) for c in (outer, text)),
        )
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"transformers cannot read {folder / 'config.json'} as a language model: {error}\n"
            "Set target.model to a decoder-only model that transformers supports."
        ) from None


def _unreachable(key: str, model: str, revision: str, error: Exception) -> UserError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return UserError(
        f"{key}: {model} is not a folder, and the hub did not give its revision "
        f"{revision} ({cause}). Check the name and the network; for a gated or private model, "
        "accept its terms and run `hf auth login`."
    )
