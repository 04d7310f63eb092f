"""Images among tokens, and the files that hold them.

An image takes as many positions as it does in the target. Its tokens are negative: three hold its
name, and the others the complement of the target's placeholder. So prompts that differ in an image
differ in their tokens, and share no hash, prefix, reply or states.
"""

import base64
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dflash.data.images import MARKER
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.system.files import atomic

NAMING = 3  # tokens
NAME_BASE = -(2**31)  # theirs lie in the 2**30 numbers from here
UNSHOWN = "an image that the target cannot take"


class Expander:
    """The target's image processor, which says how many tokens an image takes."""

    def __init__(self, folder: Path, trusted: bool, options: Mapping[str, Any]) -> None:
        from transformers import AutoProcessor

        try:
            self.processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
            self.placeholder = str(self.processor.image_token)
        except Exception as error:  # each model's has its own
            raise UserError(
                f"The data has images, and the processor in {folder} does not load "
                f"({textwrap.shorten(str(error), 160)}). Most need `pip install torchvision`. To "
                "drop those calls instead, set `data: {images: false}`."
            ) from None
        self.token = int(self.processor.tokenizer.convert_tokens_to_ids(self.placeholder))
        self.options, self.length = options, cache(self._length)

    def marked(self, text: str, markers: Sequence[str]) -> str:
        """A rendered text, with these markers for the placeholders that its template wrote."""
        pieces = text.split(self.placeholder)
        if len(pieces) != len(markers) + 1:
            cause = f"the prompt has {len(pieces) - 1} of {self.placeholder} for {len(markers)}"
            raise Unusable(UNSHOWN, cause)
        return "".join(itertools.chain(*zip(pieces, [*markers, ""], strict=True)))

    def unmarked(self, text: str) -> str:
        """A marked text with the target's placeholders again."""
        return MARKER.sub(lambda _: self.placeholder, text)

    def expanded(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        """The tokens of a marked text, from those that it has with placeholders."""
        markers = MARKER.finditer(text)
        for token in tokens:
            if token == self.token and (marker := next(markers, None)):
                yield from (np.frombuffer(bytes.fromhex(marker[1]), ">i4") + NAME_BASE).tolist()
                yield from [~token] * (self.length(int(marker[2]), int(marker[3])) - NAMING)
            else:
                yield token

    def inputs(self, text: str, images: list[Image.Image]) -> Any:
        """What transformers' model takes for a text with placeholders."""
        given = {"text": text, "images": images, "add_special_tokens": False}
        return self.processor(**given, return_tensors="pt", **self.options)

    def _length(self, width: int, height: int) -> int:
        try:
            inputs = self.inputs(self.placeholder, [Image.new("RGB", (width, height))])
        except (ValueError, ZeroDivisionError) as error:
            raise Unusable(UNSHOWN, str(error)[:200]) from None
        if (length := int(inputs["input_ids"].shape[1])) <= NAMING:
            raise Unusable(UNSHOWN, f"it has only {width}x{height} pixels")
        return length


class Collapsed(NamedTuple):
    """Tokens as a server takes them: with one placeholder for each image, and those in order."""

    tokens: list[int]
    names: list[str]

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Collapsed":
        if not has_images(tokens):
            return cls(list(tokens), [])
        kept, names = list[int](), list[str]()
        for is_name, run in itertools.groupby(tokens, lambda token: token < NAME_BASE // 2):
            own = list(run)
            if is_name:
                names.append((np.array(own) - NAME_BASE).astype(">i4").tobytes().hex())
            else:
                kept += [~own[0]] * (own[0] < 0) + [token for token in own if token >= 0]
        return cls(kept, names)

    def urls(self, folders: Sequence[Path]) -> Iterator[str]:
        """The images as data URLs, from the first of the folders that has each."""
        for name in self.names:
            if not (path := next(filter(Path.exists, (one / name for one in folders)), None)):
                raise UserError(f"The stored image {name} is lost. Add `-R prepare`.")
            yield f"data:image/*;base64,{base64.b64encode(path.read_bytes()).decode()}"


def has_images(tokens: Sequence[int]) -> bool:
    return min(tokens, default=0) < 0


def store_images(folder: Path, images: Mapping[str, bytes]) -> None:
    for name, content in images.items():
        if not (folder / name).exists():
            with atomic(folder / name) as partial:
                partial.write_bytes(content)
