"""Saves and drafts with speculators and NeMo. Run as a script, with those packages on the path."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3Config


def with_speculators(export, target, target_folder, tokens, folder):
    """It is given the export's weights, and saves them as its own."""
    clients = "openai openai.types.chat openai.types.completion aiohttp httpx"
    for unused in (*clients.split(), "datasets", "hs_connectors"):
        sys.modules[unused] = MagicMock()
    from speculators import SpeculatorModel

    ours = json.loads((export / "config.json").read_text())
    own, kind = ours["dflash_config"], export.name.removeprefix("export-")
    sizes = "hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
    sizes += " num_key_value_heads vocab_size max_position_embeddings rope_parameters"
    taps = [tap + 1 for tap in own["target_layer_ids"]]
    model = SpeculatorModel.registry[kind].from_training_args(
        Qwen3Config(**{key: ours[key] for key in sizes.split()}),
        **own | {"target_layer_ids": taps, "markov_rank": ours.get("markov_rank")},
        verifier_name_or_path=target_folder,
        draft_vocab_size=ours["vocab_size"],
        draft_attn_impl="eager",
        sample_from_anchor=False,
    )
    assert not model.load_state_dict(load_file(export / "model.safetensors"), False).unexpected_keys
    model.save_pretrained(folder)
    states = target(tokens, output_hidden_states=True).hidden_states
    context, ones = torch.cat([states[tap] for tap in taps], -1), torch.ones_like(tokens)
    _, logits, _, valid, places = model._backbone_forward(
        context, tokens, ones, states[-1], 0 * ones, max_anchors=16
    )
    blocks = (part.view(16, -1) for part in (places, valid, logits.argmax(-1)))
    return {
        int(at[0]): top[1:].tolist() for at, real, top in zip(*blocks, strict=True) if real.any()
    }


def with_nemo(export, target, target_folder, tokens, folder):
    from nemo_automodel.components.speculative.dspark.draft_qwen3 import Qwen3DSparkModel

    config = Qwen3Config.from_pretrained(export, num_anchors=1)
    config.num_anchors, config._attn_implementation = 1, "sdpa"
    model, drafts = Qwen3DSparkModel(config).float().eval(), {}
    loading = model.load_state_dict(load_file(export / "model.safetensors"), False)
    assert not loading.unexpected_keys and len(loading.missing_keys) == 2
    model.initialize_embeddings_and_head(
        embed_tokens=target.model.embed_tokens, lm_head=target.lm_head
    )
    states = target(tokens, output_hidden_states=True).hidden_states
    context = torch.cat([states[tap + 1] for tap in config.target_layer_ids], -1)
    for anchor in range(1, tokens.shape[1]):
        block = torch.tensor(
            [[tokens[0, anchor]] + [config.mask_token_id] * (config.block_size - 1)]
        )
        hidden = model._forward_backbone(
            position_ids=torch.arange(anchor + config.block_size)[None],
            noise_embedding=model.embed_tokens(block),
            target_hidden_states=context[:, :anchor],
        )
        logits = model.compute_logits(hidden[:, 0 if config.sample_from_anchor else 1 :])
        chosen, _ = model.sample_draft_tokens(logits, first_prev_token_ids=block[:, 0])
        drafts[anchor] = chosen[0].tolist()
    return drafts


if __name__ == "__main__":
    peer, export, target_folder, tokens, folder = sys.argv[1:]
    target = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    with torch.no_grad():
        run = {"speculators": with_speculators, "nemo": with_nemo}[peer]
        drafts = run(
            Path(export), target, target_folder, torch.tensor([json.loads(tokens)]), folder
        )
    Path(folder, "drafts.txt").write_text(json.dumps(drafts))
