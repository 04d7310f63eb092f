"""Shards: documents in Arrow IPC files, with or without the target's hidden states.

Files are memory-mapped, and each document has its own checksum, so that reading one costs only its
own bytes. docs/formats.md gives the layout.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from errno import ENOENT
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from dflash.errors import Damaged, check_version
from dflash.system.files import atomic

VERSION = 1
SHARD_DOCUMENTS = 256

SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.int32())),
        ("supervised", pa.large_list(pa.uint8())),
        ("validation", pa.bool_()),
        ("states", pa.large_binary()),
        ("checksum", pa.uint64()),
        ("conversation", pa.large_string()),
    ]
)


@dataclass(frozen=True)
class Document:
    """A conversation as tokens, or one of its parts if the template rewrites its history."""

    tokens: np.ndarray  # int32 [length]
    supervised: np.ndarray  # bool [length]: the target wrote this token, or would have
    validation: bool = False
    states: np.ndarray | None = None  # uint8 [length, bytes of a token's tapped states]
    conversation: str = ""  # as JSON, if this is its first prompt and more turns are to follow

    def checksum(self) -> int:
        digest = xxhash.xxh3_64(bytes([self.validation]))
        for array in (self.tokens, self.supervised, self.states):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        digest.update(self.conversation.encode())
        return digest.intdigest()


def write_shard(
    path: Path, documents: Sequence[Document], states: np.ndarray | None = None, dtype: str = ""
) -> None:
    """Write documents to a shard file, with their hidden states if those are given.

    `states` are the bytes of all the documents' states, in order: uint8 [tokens, bytes].
    """
    offsets = np.cumsum([0, *(len(document.tokens) for document in documents)], dtype=np.int64)
    checksums = [
        replace(document, states=None if states is None else states[start:end]).checksum()
        for document, (start, end) in zip(documents, pairwise(offsets), strict=True)
    ]
    width = 0 if states is None else states.shape[1]
    buffers = [None, pa.py_buffer(offsets * width), pa.py_buffer(b"" if states is None else states)]
    columns = [
        [document.tokens for document in documents],
        [document.supervised.view(np.uint8) for document in documents],
        [document.validation for document in documents],
        pa.Array.from_buffers(pa.large_binary(), len(documents), buffers),
        checksums,
        [document.conversation for document in documents],
    ]
    schema = SCHEMA.with_metadata({"version": str(VERSION), "dtype": dtype})
    # States can be captured again, so after a power cut the checksums are enough.
    with atomic(path, durable=states is None) as partial, pa.ipc.new_file(partial, schema) as file:
        # No more open than its folder, from which a hard link may take it.
        partial.chmod(partial.stat().st_mode & path.parent.stat().st_mode)
        file.write_batch(pa.record_batch(columns, schema=schema))


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with pa.memory_map(str(path)) as source:
                batch = pa.ipc.open_file(source).get_batch(0)
            batch.validate(full=True)
            check_version(path, int(batch.schema.metadata[b"version"]), VERSION)
            self._offsets = batch["tokens"].offsets.to_numpy()
            self._tokens = batch["tokens"].values.to_numpy()
            self._supervised = batch["supervised"].values.to_numpy().view(bool)
            self._checksums = batch["checksum"].to_numpy()
            # As raw buffers. Indexing the column would copy a value while holding the GIL, and so
            # keep the training thread from launching its kernels.
            _, ends, states = batch["states"].buffers()
            self._state_offsets = np.frombuffer(ends, np.int64)
            self._states = np.frombuffer(states or b"", np.uint8)
            self.validation = np.array(batch["validation"].to_pylist(), bool)
            self._conversations = batch["conversation"] if batch.num_columns > 5 else None
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            # Arrow's complaints of the content have no errno. The system's, such as a lack of
            # memory or of permission, are no reason to replace the file.
            errno = getattr(error, "errno", None)
            if isinstance(error, MemoryError) or errno not in (None, ENOENT):
                raise
            raise Damaged(path, str(error)) from None
        self.lengths = np.diff(self._offsets)

    def __len__(self) -> int:
        return len(self.lengths)

    def text_hashes(self) -> list[int]:
        """A hash of each document's tokens and mask, computed without reading its states."""
        spans = (slice(*pair) for pair in pairwise(self._offsets))
        texts = (self._tokens[span].tobytes() + self._supervised[span].tobytes() for span in spans)
        return list(map(xxhash.xxh3_128_intdigest, texts))

    def __iter__(self) -> Iterator[Document]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Document:
        span = slice(*self._offsets[index : index + 2])
        raw = self._states[slice(*self._state_offsets[index : index + 2])]
        try:
            states = raw.reshape(self.lengths[index], -1) if len(raw) else None
        except ValueError as error:
            raise Damaged(self.path, str(error)) from None
        validation = bool(self.validation[index])
        rest = self._conversations[index].as_py() if self._conversations else ""
        document = Document(
            self._tokens[span], self._supervised[span], validation, states, rest or ""
        )
        if document.checksum() != self._checksums[index]:
            raise Damaged(self.path, f"document {index} does not match its checksum")
        return document


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.arrow"


class Corpus:
    """The text shards that the generate stage wrote, as one list of documents."""

    def __init__(self, folder: Path, shards: int, kept_open: int = 128) -> None:
        """Index the shards in `folder`, of which at most `kept_open` stay open.

        The pages that were read of an open shard count as this process's memory.
        """
        self.paths = [shard_path(folder, number) for number in range(shards)]
        lengths, validation = [], []
        for shard in map(Shard, self.paths):
            lengths.append(shard.lengths)
            validation.append(shard.validation)
        self.starts = np.cumsum([0, *map(len, lengths[:-1])]).tolist()  # each shard's first
        self.lengths, self._drawn = np.concatenate(lengths), np.concatenate(validation)
        self._open = lru_cache(kept_open)(Shard)

    @cached_property
    def validation(self) -> np.ndarray:
        """A mask of the documents that are for validation.

        If none or all were drawn, they are those with the last one's prompt.
        """
        if self._drawn.any() and not self._drawn.all():
            return self._drawn
        prompts = np.array([prompt_hash(d.tokens[: d.supervised.argmax() or None]) for d in self])
        alike = prompts == prompts[-1]
        return alike & ~alike.all()

    def __getitem__(self, index: int) -> Document:
        shard = bisect.bisect_right(self.starts, index) - 1
        return self._open(self.paths[shard])[index - self.starts[shard]]

    def __iter__(self) -> Iterator[Document]:
        return (document for path in self.paths for document in Shard(path))


class Digest:
    """A hash of documents' tokens and masks, with any turns that are still to be asked."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add(self, document: Document) -> None:
        self._hash.update(len(document.tokens).to_bytes(8, "little"))
        self._hash.update(document.tokens.tobytes() + document.supervised.tobytes())
        self._hash.update(document.conversation.encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def prompt_hash(tokens: Sequence[int] | np.ndarray, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(tokens, np.int32).tobytes(), seed)


def reply_bounds(document: Document) -> list[list[int]]:
    """The start and the end of each run of supervised tokens."""
    edges = np.flatnonzero(np.diff(document.supervised, prepend=False, append=False))
    return edges.reshape(-1, 2).tolist()


def prompt_hashes(document: Document) -> list[int]:
    """A hash of what comes before each reply."""
    starts = np.flatnonzero(document.supervised[1:] & ~document.supervised[:-1]) + 1
    return [prompt_hash(document.tokens[:start]) for start in starts]


def is_validation(prompt: Sequence[int] | np.ndarray, fraction: float, seed: int) -> bool:
    """Whether a conversation is for validation. Repeats of a prompt land on the same side."""
    return prompt_hash(prompt, seed) < fraction * 2**64
