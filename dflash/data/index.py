"""One pass over the data that fingerprints every example, and later ones that fetch a few."""

import itertools
import pickle
from array import array
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from dflash.data.calls import Call
from dflash.data.conversations import ConversationParser
from dflash.data.reader import Tally, examples_of, parse_examples
from dflash.data.values import check_limits
from dflash.errors import UserError

Files = Sequence[tuple[Path, Path | None]]  # each with the copy to read in its place, if any


class Index:
    """The usable examples of some files, numbered from 0. It holds none of their text."""

    def __init__(
        self,
        files: Files,
        parser: ConversationParser,
        tally: Tally,
        known: Mapping[int, Call],
        most: int | None = None,
    ) -> None:
        """Read the first `most` examples. One that is `known` by its hash is not parsed."""
        self.files, self.parser = files, parser
        self.calls: list[Call] = []
        self.hashes, self._numbers = array("Q"), [array("q") for _ in files]
        self.with_images: set[int] = set()  # by hash; a file or a URL may have changed by next time

        def fingerprint(example: Any) -> tuple[int, Call]:
            check_limits(example)
            key = xxhash.xxh3_64_intdigest(pickle.dumps(example))  # as bytes; it is never loaded
            if key in known:
                return key, known[key]
            if (conversation := parser.conversation(example)).images:
                self.with_images.add(key)
            return key, Call.of(conversation, parser.keeps)

        found = (
            (numbers, *parsed)
            for numbers, (path, copy) in zip(self._numbers, files, strict=True)
            for parsed in parse_examples(path, fingerprint, tally, parser, copy)
        )
        for numbers, number, _, (key, call) in itertools.islice(found, most):
            numbers.append(number)
            self.hashes.append(key)
            self.calls.append(call)
        if files and not tally.read:
            raise UserError(f"{files[0][0]} holds no conversation: it is empty.")

    def examples(self, wanted: Container[int]) -> Iterator[tuple[int, str, Any]]:
        """Read these examples again, in order: each with its index and its location."""
        first = 0
        for numbers, (path, copy) in zip(self._numbers, self.files, strict=True):
            indices = {n: index for index, n in enumerate(numbers, first) if index in wanted}
            first += len(numbers)
            examples = itertools.islice(
                examples_of(path, self.parser, copy), max(indices, default=-1) + 1
            )
            yield from ((indices[n], *one) for n, one in enumerate(examples) if n in indices)
