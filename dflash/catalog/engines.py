"""The engines that run the target, by their name in the config, and what each can do."""

from dataclasses import dataclass

BUILTIN, VLLM, SGLANG, LLAMA_CPP = "builtin", "vllm", "sglang", "llama.cpp"


@dataclass(frozen=True)
class EngineKind:
    title: str
    module: str  # "file.Class" in engines/: a subclass of `engine.Engine`
    writes: bool = False  # training text, as `target.engine`
    captures: bool = False  # hidden states, as `capture.engine`
    serves: bool = False  # a drafter, so the card has its command and bench can measure it
    is_program: bool = False  # that the workflow starts, with the settings of `engines.<name>`
    splits: bool = False  # a target over several GPUs
    reads_gguf: bool = False
    owned_by: str = ""  # what its server's /v1/models says


ENGINES = {
    BUILTIN: EngineKind("the built-in engine", "builtin.Builtin", writes=True, captures=True),
    VLLM: EngineKind(
        "vLLM",
        "vllm.Vllm",
        writes=True,
        captures=True,
        serves=True,
        is_program=True,
        splits=True,
        owned_by="vllm",
    ),
    SGLANG: EngineKind("SGLang", "sglang.Sglang", serves=True, owned_by="sglang"),
    LLAMA_CPP: EngineKind(
        "llama.cpp",
        "llamacpp.LlamaCpp",
        serves=True,
        is_program=True,
        reads_gguf=True,
        owned_by="llamacpp",
    ),
}


def engines_with(ability: str) -> list[str]:
    """The names of the engines for which the `EngineKind` field named `ability` is true."""
    return [name for name, kind in ENGINES.items() if getattr(kind, ability)]
