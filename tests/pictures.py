"""Images, calls that hold them, and a tiny target that reads them."""

import base64
import io

import numpy as np
import tiny
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    Idefics3Config,
    Idefics3ImageProcessor,
    Idefics3Processor,
)

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>a\n{% endif %}"
)
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def png(seed, size=(40, 20), form="PNG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def url(seed, **options):
    return f"data:image/png;base64,{base64.b64encode(png(seed, **options)).decode()}"


def call(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": one}} for one in urls]
    content = [*parts, {"type": "text", "text": text}]
    return {"request": {"messages": [{"role": "user", "content": content}]}}


def save_target(folder, **shape):
    """An Idefics3, which cuts an image into up to four tiles of four tokens, and adds the whole."""
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<global-img>", *TILES], special_tokens=True)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = Idefics3Processor(Idefics3ImageProcessor(**sizes), tokenizer, 4, TEMPLATE)
    processor.save_pretrained(folder)
    text = tiny.language_model(vocab_size=272, **shape).config.to_dict()
    vision = {"hidden_size": 64, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = Idefics3Config(
        text_config=text,
        vision_config=vision | {"num_hidden_layers": 1, "num_attention_heads": 1},
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.STOP,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    return folder
