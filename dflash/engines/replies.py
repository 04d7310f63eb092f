"""The target writes prompts for itself, and answers those and the user's, turn by turn."""

import numpy as np

from dflash.config import DataConfig
from dflash.data.conversations import Conversation
from dflash.data.dialogue import Dialogue
from dflash.data.shards import SHARD_DOCUMENTS, Document, Shard, held_out, shard_path, write_shard
from dflash.data.template import Template
from dflash.engines.interface import Complete, Request
from dflash.planning.paths import Paths
from dflash.planning.records import PrepareRecord

PROMPT_TEMPERATURE = 0.8
PROMPT, REPLY = 0, 1  # two streams of random numbers


class Writer:
    """Shards are numbered with the prepared ones first, then those of the target's own prompts."""

    def __init__(
        self, paths: Paths, data: DataConfig, template: Template, complete: Complete
    ) -> None:
        self.paths, self.data, self.template, self.complete = paths, data, template, complete
        self.prepared = PrepareRecord.read(paths).shards

    def write(self, numbers: list[int]) -> None:
        """Write these shards, together."""
        shards = {
            number: [Dialogue(self.template, prompt, self.data.max_length) for prompt in prompts]
            for number, prompts in self._prompts(numbers).items()
        }
        going = {(n, i): one for n, dialogues in shards.items() for i, one in enumerate(dialogues)}
        while going := {index: one for index, one in going.items() if one.open}:
            requests = [self._request(one.document, index) for index, one in going.items()]
            replies = self.complete(requests, self.template.stop_tokens, self.data.temperature)
            for dialogue, reply in zip(going.values(), replies, strict=True):
                dialogue.answer(reply)
        for number, dialogues in shards.items():
            documents = [document for dialogue in dialogues for document in dialogue.documents]
            write_shard(shard_path(self.paths.folder("generate"), number), documents)

    def _request(self, prompt: Document, index: tuple[int, int]) -> Request:
        length = len(prompt.tokens)
        room = min(self.data.max_new_tokens, self.data.max_length - length)
        return Request(prompt.tokens.tolist(), room, (self.data.seed, REPLY, *index, length))

    def _prompts(self, numbers: list[int]) -> dict[int, list[Document]]:
        data, template, source = self.data, self.template, self.paths.folder("prepare")
        shards = {
            number: list(Shard(shard_path(source, number))) if number < self.prepared else []
            for number in numbers
        }
        origins, requests = [], []
        for number in (number for number in numbers if number >= self.prepared):
            first = (number - self.prepared) * SHARD_DOCUMENTS
            for index in range(first, min(first + SHARD_DOCUMENTS, data.self_prompts)):
                opener = data.openers[index % len(data.openers)]
                origins.append((number, opener))
                seed = data.seed, PROMPT, index
                requests.append(Request(template.user_turn(opener), data.self_prompt_tokens, seed))
        replies = self.complete(requests, template.user_stop_tokens(), PROMPT_TEMPERATURE)
        for (number, opener), reply in zip(origins, replies, strict=True):
            text = (opener + template.decode(reply)).strip()
            asked = Conversation([{"role": "user", "content": text}])
            tokens = np.array(template.prompt(asked), np.int32)
            if text and len(tokens) + 2 <= data.max_length:
                validation = held_out(tokens, data.validation_fraction, data.seed)
                shards[number].append(Document(tokens, np.zeros(len(tokens), bool), validation))
        return shards
