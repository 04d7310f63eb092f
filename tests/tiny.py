"""Tiny models with random weights, and data for them."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dflash.data.batches import Batcher
from dflash.data.shards import Document
from dflash.drafter.model import Drafter
from dflash.drafter.spec import DrafterSpec
from dflash.target.tables import Tables

CPU = torch.device("cpu")
VOCABULARY, STOP, SPARE = 264, 257, 258
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 4}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n{% if enable_thinking %}hm{% endif %}{% endif %}"
)


def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<spare>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def language_model(family="llama", **changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.08,
        "bos_token_id": 256,
        "eos_token_id": STOP,
        "tie_word_embeddings": False,
    }
    if family == "gpt2":
        del settings["head_dim"], settings["num_key_value_heads"]
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **settings | changes)
    ).eval()


def save_target(folder):
    language_model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def spec(**changes):
    settings = {
        "layers": 2,
        "block_size": 8,
        "mask_token_id": SPARE,
        "target_layer_ids": [1, 3],
        "num_target_layers": 6,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "heads": 4,
        "kv_heads": 2,
        "head_dim": 16,
        "max_positions": 512,
    }
    return DrafterSpec(**settings | changes)


def drafter(**changes):
    """With weights large enough for attention to matter."""
    torch.manual_seed(1)
    model = Drafter(spec(**changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.15)
    return model


def tables(dtype=torch.float32, device=CPU):
    torch.manual_seed(2)
    return Tables(*(torch.randn(VOCABULARY, 64).mul(0.2).to(device, dtype) for _ in range(2)))


def documents(lengths, seed=0, dtype=torch.float32):
    """Random tokens and states; the first third of each is its prompt."""
    rng = np.random.default_rng(seed)
    return [
        Document(
            rng.integers(256, size=length, dtype=np.int32),
            np.arange(length) >= length // 3,
            states=torch.tensor(rng.normal(size=(length, 128))).to(dtype).view(torch.uint8).numpy(),
        )
        for length in lengths
    ]


def batcher(row_tokens=128, row_slots=128, dtype=torch.float32, device=CPU):
    return Batcher(spec(), row_tokens, row_slots, device, dtype)
