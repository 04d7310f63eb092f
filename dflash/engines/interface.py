"""The requests to the target and its replies, as they are on any engine."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dflash.tokens.images import Collapsed, has_images
from dflash.tokens.prompts import Prompt
from dflash.tokens.sampling import Sampling

COMPLETIONS, WITH_IMAGES = "/v1/completions", "/inference/v1/generate"
OF_COMPLETIONS = "prompt", "return_token_ids", "response_format"  # fields that the other lacks


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: tuple[int, ...] = (0,)  # a sampled reply follows from this, whatever its batch
    image_folders: tuple[Path, ...] = ()  # that hold the prompt's images

    @classmethod
    def of(cls, prompt: Prompt, seed: int = 0) -> "Request":
        return cls(prompt.tokens, prompt.max_new_tokens, prompt.sampling, (seed,))

    @cached_property
    def has_images(self) -> bool:
        return has_images(self.prompt)

    @property
    def server_seed(self) -> int:
        return int(np.random.default_rng(self.seed).integers(2**31))

    @property
    def openai_fields(self) -> dict[str, Any]:
        """The request's limit and sampling, with nothing left to a server's defaults."""
        sampling = self.sampling
        fields = {
            "max_tokens": self.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        schema = {"name": "reply", "schema": json.loads(sampling.schema or "{}")}
        held = {"response_format": {"type": "json_schema", "json_schema": schema}}
        return fields | (held if sampling.schema else {})

    @property
    def vllm_fields(self) -> dict[str, Any]:
        """The fields that vLLM and SGLang add: token ids, and the rest of the sampling."""
        return {
            "prompt": list(self.prompt),
            "return_token_ids": True,
            "stop_token_ids": sorted(self.sampling.stop_tokens),
            "top_k": self.sampling.top_k or -1,
            "min_p": 0.0,  # or vLLM would take these from the model's generation config
            "repetition_penalty": 1.0,
        }

    def for_vllm(self, **sampling: Any) -> tuple[str, dict[str, Any]]:
        """The path and the body by which vLLM takes this request, with more `sampling` fields.

        Only one of its routes takes images beside token ids.
        """
        fields = self.openai_fields | self.vllm_fields | sampling
        if not self.has_images:
            return COMPLETIONS, fields
        own = {name: value for name, value in fields.items() if name not in OF_COMPLETIONS}
        own |= {"structured_outputs": {"json": schema}} if (schema := self.sampling.schema) else {}
        prompt = Collapsed.of(self.prompt)
        parts = [{"type": "image_url", "url": url} for url in prompt.urls(self.image_folders)]
        return WITH_IMAGES, {
            "token_ids": prompt.tokens,
            "content_parts": parts,
            "sampling_params": own,
        }

    def without_schema(self) -> "Request":
        return replace(self, sampling=replace(self.sampling, schema=""))


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # with the stop token, if one came
    # The tokens that each verify step committed, after the prefill's one. Only our engine tells.
    commits: list[int] = field(default_factory=list)
    ignored_schema: bool = False  # a server refused the request's, and answered without it


Complete = Callable[[Sequence[Request]], list[Reply]]


class Counters(NamedTuple):
    """A server's own count of its speculative decoding."""

    verify_steps: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Counters"]) -> "Counters":
        return cls(*map(sum, zip(*parts, strict=True)))

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted / self.verify_steps if self.verify_steps else None


class Completer(ABC):
    """A running engine that answers requests: in this process, or over HTTP."""

    # A server wants so many threads to call `complete`, a request each. 0 wants batches.
    concurrency = 0
    capacity = 0  # the tokens that its requests should hold at one time, if there is a limit
    enforces_schemas = True

    @abstractmethod
    def complete(self, requests: Sequence[Request]) -> list[Reply]: ...

    def batch_size(self, length: int, sampling: Sampling) -> int:
        """How many requests of this length fill the engine, if it wants batches."""
        return 1

    def on_tokens(self, count: int) -> None:  # noqa: B027
        """Report tokens as they are written. A caller that shows progress replaces it."""

    def poll(self) -> None:  # noqa: B027
        """Look after a server, while threads wait for it. It is called twice a second."""
