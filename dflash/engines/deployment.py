"""What a server is to serve: the target, its drafter, and their settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dflash.catalog.engines import LLAMA_CPP
from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.planning.paths import TEMPLATE_FILE, Paths
from dflash.planning.served import PLAIN, Tuning
from dflash.sources import is_local, public_name
from dflash.system.files import user_path
from dflash.target.spec import TargetShape

NGRAMS = range(2, 9)  # the lengths that n-gram drafting matches, of which the longest wins


@dataclass(frozen=True)
class Deployment:
    model: str  # target.model, or the folder in which its adapter is merged
    revision: str | None  # its commit, if it is on the hub
    trusted: bool
    home: Path  # results/<name>/
    target_gguf: Path
    draft_length: int  # 0 serves the target alone
    context: int | None = None  # tokens of one request; None is as many as fit
    concurrency: int | None = None  # None leaves it to the engine
    method: str = PLAIN  # a draft head's, or a baseline's
    # A baseline's own keys for the server, such as `model`. None means our drafter.
    baseline: Mapping[str, Any] | None = None
    drafter: Path | None = None  # if it is not the one in `home`
    tuning: Tuning = field(default_factory=Tuning)
    tensor_parallel: int = 1
    model_type: str = ""  # the target's
    model_impl: str = ""  # for vLLM, if its own choice would not tap the target
    is_hybrid: bool = False  # the target has recurrent layers
    images: bool = False  # whether it will be sent any
    image_options: Mapping[str, Any] = field(default_factory=dict)  # of the target's processor
    has_adapter: bool = False
    has_template: bool = False  # other than the target's own; the export holds it
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template

    @classmethod
    def of(
        cls,
        config: Config,
        revision: str,
        spec: DrafterSpec,
        paths: Paths,
        target_shape: TargetShape | None = None,
        tensor_parallel: int = 1,
    ) -> "Deployment":
        target = config.target
        commit = None if is_local(target.model) else revision
        model = target.model if commit else str(user_path(target.model))
        if target.adapter:
            model, commit = str(paths.merged_target), None
        gguf = paths.target_gguf if "gguf" in paths.keys else Path("target.gguf")
        gguf = user_path(config.engines.named(LLAMA_CPP).model or str(gguf))
        trusted, drafts = target.trust_remote_code, spec.block_size - 1
        return cls(
            *(model, commit, trusted, paths.home, gguf, drafts),
            method=spec.kind.method,
            tensor_parallel=tensor_parallel,
            model_type=target_shape.model_type if target_shape else "",
            model_impl=target_shape.model_impl if target_shape else "",
            is_hybrid=bool(target_shape and target_shape.recurrent_layers),
            has_adapter=bool(target.adapter),
            has_template=bool(target.chat_template),
            variables=target.variables,
            image_options=target.mm_processor_kwargs,
        )

    @property
    def name(self) -> str:
        """The method and its settings, in words that may be published."""
        if not self.draft_length:
            return PLAIN
        if self.baseline is not None:
            model = self.baseline.get("model")
            return " ".join(filter(None, [self.method, model and public_name(model)]))
        tuning, lengths = self.tuning, [drafts for *_, drafts in self.tuning.schedule]
        words = {
            f"{self.draft_length} draft{'s' * (self.draft_length > 1)}": not lengths,
            f"{', '.join(map(str, lengths))} drafts by load": lengths,
            "adaptive verification": tuning.adaptive,
            "sampled drafts": tuning.sampled_drafts,
            "FP8": tuning.fp8,
            "quantized weights": tuning.quantized,
        }
        return " and ".join(text for text, applies in words.items() if applies)

    def drafts_at(self, load: int) -> int:
        """The drafts that it verifies for each request, with so many in flight."""
        return next((n for _, end, n in self.tuning.schedule if load <= end), self.draft_length)

    def tuned(self, **changes: Any) -> "Deployment":
        """With these settings, but no schedule that changes nothing: it would slow the server."""
        tuning = self.tuning.but(**changes)
        is_fixed = all(drafts == self.draft_length for *_, drafts in tuning.schedule)
        return replace(self, tuning=tuning.but(schedule=()) if is_fixed else tuning)

    def template_flags(self, file_flag: str, variables_flag: str) -> list[str]:
        """The flags with which a server renders prompts as training did."""
        file = [file_flag, str(self.home / "drafter" / TEMPLATE_FILE)] * self.has_template
        variables = json.dumps(self.variables, ensure_ascii=False)
        return [*file, *[variables_flag, variables] * bool(self.variables)]

    @property
    def hub_flags(self) -> list[str]:
        """The flags for the target's revision and remote code, which vLLM and SGLang share."""
        pinned = ["--revision", self.revision] if self.revision else []
        return [*pinned, *["--trust-remote-code"] * self.trusted]
