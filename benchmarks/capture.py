"""Time capture at the Qwen3-8B shape, shards written, beside a plain transformers forward pass.

Then time the shard reader on those shards: checksums, packing, and the copy to the device. They are
still in the page cache, as the spool's are. Prints one line of JSON.

    python benchmarks/capture.py [--folder DIR] [--shards 24] [--fp8]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import workload
from workload import DEVICE, ROW_SLOTS, ROW_TOKENS, SPEC

from dflash.drafter.recipe import Phase
from dflash.target.capture import Capturer
from dflash.target.model import Target
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.shards import Shard, shard_path
from dflash.training.loader import Collator


def main() -> None:
    parser = argparse.ArgumentParser(description="Time capture and the shard reader.")
    parser.add_argument("--folder", type=Path, help="where to write; by default $TMPDIR")
    parser.add_argument("--shards", type=int, default=24, help="each is one standard row")
    parser.add_argument("--fp8", action="store_true", help="store the states in FP8")
    options = parser.parse_args()
    model, documents = workload.random_target(), workload.random_documents()
    ids = torch.from_numpy(np.stack([document.tokens for document in documents])).to(DEVICE).long()
    with torch.no_grad():
        plain = workload.median_seconds(
            lambda: model(ids, use_cache=False, output_hidden_states=True)
        )

    capturer = Capturer(Target(model, SPEC.target_layer_ids), options.fp8)
    documents = list(map(Excerpt.whole, documents))
    unwritten = workload.median_seconds(lambda: capturer.states(documents))
    collator = Collator(SPEC, ROW_TOKENS, ROW_SLOTS, DEVICE, torch.bfloat16, options.fp8)

    def read(path: Path) -> None:
        collator.batch(list(Shard(path)), Phase(workload.BLOCK), (0,))

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        paths = [shard_path(Path(folder), number) for number in range(options.shards)]
        written = workload.seconds(lambda: list(capturer.write((p, documents) for p in paths)))
        with ThreadPoolExecutor(collator.prefetch) as readers:
            reading = workload.seconds(lambda: list(readers.map(read, paths)))
        size = sum(path.stat().st_size for path in paths)
    tokens = len(paths) * ROW_TOKENS
    workload.show(
        transformers_tokens_per_s=round(ROW_TOKENS / plain),
        capture_tokens_per_s=round(tokens / written),
        ratio=round(len(paths) * plain / written, 2),
        without_writing_tokens_per_s=round(ROW_TOKENS / unwritten),
        reader_tokens_per_s=round(tokens / reading),
        bytes_per_token=round(size / tokens),
    )


if __name__ == "__main__":
    main()
