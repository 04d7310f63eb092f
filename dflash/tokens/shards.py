"""Shards: documents in Arrow IPC files, with or without the target's hidden states.

Files are memory-mapped, and each document has its own checksum, so that reading one costs only its
own bytes. docs/formats.md gives the layout.
"""

import bisect
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from errno import ENOENT
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from dflash.errors import Damaged, check_version
from dflash.system.files import atomic

VERSION = 2
SHARD_DOCUMENTS = 256

SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.int32())),
        ("supervised", pa.large_list(pa.uint8())),
        ("validation", pa.bool_()),
        ("states", pa.large_binary()),
        ("checksum", pa.uint64()),
        ("conversation", pa.large_string()),
        ("sampling", pa.large_string()),
        ("source", pa.large_string()),
        ("start", pa.int64()),
    ]
)


NOTES = "conversation", "sampling", "source", "start"  # the columns that a shard may lack


@dataclass(frozen=True)
class Document:
    """A conversation as tokens, or one of its parts if the template rewrites its history."""

    tokens: np.ndarray  # int32 [length]
    supervised: np.ndarray  # bool [length]: the target wrote this token, or would have
    validation: bool = False
    states: np.ndarray | None = None  # uint8 [length, bytes of a token's tapped states]
    conversation: str = ""  # as JSON, if this is its first prompt and more turns are to follow
    sampling: str = ""  # as JSON: what its request stated or, once it is written, what was used
    source: str = ""  # if this is an excerpt, the `text_hash` of the whole document
    start: int = 0  # its position there

    def text_hash(self) -> str:
        """A hash of the whole document's tokens and mask, by which its states are found."""
        return self.source or _text_hash(self.tokens, self.supervised)

    def part(self, start: int, first: int, end: int) -> "Document":
        """The excerpt between two positions of the whole document, supervised from `first` on."""
        span = slice(start - self.start, end - self.start)
        supervised = self.supervised[span] & (np.arange(start, end) >= first)
        states = None if self.states is None else self.states[span]
        return Document(
            self.tokens[span], supervised, self.validation, states, "", "", self.text_hash(), start
        )

    @property
    def first_prompt(self) -> np.ndarray:
        return self.tokens[: self.supervised.argmax() or None]

    def checksum(self) -> int:
        digest = xxhash.xxh3_64(bytes([self.validation]))
        for array in (self.tokens, self.supervised, self.states):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        digest.update(f"{self.conversation}{self.sampling}{self.source}{self.start or ''}".encode())
        return digest.intdigest()


def write_shard(
    path: Path,
    documents: Sequence[Document],
    states: np.ndarray | None = None,
    dtype: str = "",
    left_out: Mapping[str, int] | None = None,  # what its conversations lack, by reason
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
        *([getattr(document, name) for document in documents] for name in NOTES),
    ]
    about = {"version": str(VERSION), "dtype": dtype, "left_out": json.dumps(left_out or {})}
    schema = SCHEMA.with_metadata(about)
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
            self._notes = {name: batch[name] for name in NOTES if name in batch.schema.names}
            self.left_out = Counter(json.loads(batch.schema.metadata.get(b"left_out", "{}")))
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

    def places(self) -> Iterator[tuple[str, int, int]]:
        """Each document's `text_hash`, start and end, found without reading its states."""
        for index, (begin, end) in enumerate(pairwise(self._offsets.tolist())):
            notes, text = self._notes_of(index), (self._tokens, self._supervised)
            source = notes.get("source") or _text_hash(*(column[begin:end] for column in text))
            yield source, notes.get("start", 0), notes.get("start", 0) + end - begin

    def replies(self) -> np.ndarray:
        """Every reply's document, start and end, as [replies, 3]."""
        parted = np.insert(self._supervised, self._offsets[:-1], False)  # before each document
        edges = np.flatnonzero(np.diff(parted, append=False)).reshape(-1, 2)
        firsts = self._offsets[:-1] + np.arange(len(self))
        document = firsts.searchsorted(edges[:, 0], "right") - 1
        return np.column_stack([document, edges - firsts[document, None]])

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
        text = self._tokens[span], self._supervised[span]
        document = Document(*text, validation, states, **self._notes_of(index))
        if document.checksum() != self._checksums[index]:
            raise Damaged(self.path, f"document {index} does not match its checksum")
        return document

    def _notes_of(self, index: int) -> dict[str, Any]:
        return {name: own for name, column in self._notes.items() if (own := column[index].as_py())}


def _text_hash(tokens: np.ndarray, supervised: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.tobytes() + supervised.tobytes())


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
    def replies(self) -> np.ndarray:
        """Every reply's document, start and end, as [replies, 3]."""
        found = zip(self.starts, self.paths, strict=True)
        return np.concatenate(
            [np.add(Shard(path).replies(), [first, 0, 0]) for first, path in found]
        )

    @cached_property
    def validation(self) -> np.ndarray:
        """A mask of the documents that are for validation.

        If none or all were drawn, they are those with the last one's prompt.
        """
        if self._drawn.any() and not self._drawn.all():
            return self._drawn
        prompts = np.array([prompt_hash(document.first_prompt) for document in self])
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
