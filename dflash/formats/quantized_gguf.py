"""A quantized copy of drafter.gguf, for llama.cpp on a CPU.

Most of a small drafter's step is the target's head, so the copy has a 4-bit one of its own. It thus
holds weights of the target, and is never published.
"""

import re
from contextlib import closing, suppress
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Kind

from dflash.system.files import atomic

MATRICES = re.compile(r"(fc|blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down)))\.weight")
HEAD, EMBEDDING = "output.weight", "token_embd.weight"
UNQUANTIZED = Kind.F32, Kind.F16, Kind.BF16


def save_quantized(path: Path, drafter: Path, target: Path) -> None:
    """Write the copy, from the GGUFs of drafter and target."""
    source = gguf.GGUFReader(drafter)
    metadata = {name: field for name, field in source.fields.items() if "GGUF." not in name}
    architecture = metadata.pop(gguf.Keys.General.ARCHITECTURE).contents()
    with atomic(path) as partial, closing(gguf.GGUFWriter(partial, architecture)) as writer:

        def add(name: str, tensor: gguf.ReaderTensor, kind: Kind) -> None:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)

        for name, field in metadata.items():
            writer.add_key_value(name, field.contents(), *field.types)
        for tensor in source.tensors:
            shrinks = MATRICES.fullmatch(tensor.name) and _fits(tensor, Kind.Q8_0)
            add(tensor.name, tensor, Kind.Q8_0 if shrinks else tensor.tensor_type)
        if (head := _head(target)) and _fits(head, Kind.Q4_0):
            add(HEAD, head, Kind.Q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _head(target: Path) -> gguf.ReaderTensor | None:
    """The target's head, if this file surely has it. Otherwise llama.cpp lends the target's own."""
    with suppress(ValueError):  # a user's GGUF may be newer than the package
        file = gguf.GGUFReader(target)
        if gguf.Keys.Split.LLM_KV_SPLIT_COUNT not in file.fields:
            tensors = {tensor.name: tensor for tensor in file.tensors}
            return tensors.get(HEAD, tensors.get(EMBEDDING))
    return None


def _fits(tensor: gguf.ReaderTensor, kind: Kind) -> bool:
    """Whether a tensor is unquantized, and its rows are whole blocks of this kind."""
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    return tensor.tensor_type in UNQUANTIZED and not tensor.shape[0] % block
