"""Reading an evaluation source into prompts that were not trained on."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from dflash.config import Config
from dflash.data.calls import exchanges
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.images import ImageReader
from dflash.data.index import Files
from dflash.data.messages import says_something
from dflash.data.reader import Tally, read_conversations
from dflash.data.requests import Stated
from dflash.data.values import Unusable
from dflash.tokens.documents import to_documents
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import prompt_hash, reply_bounds
from dflash.tokens.template import Template

TRAINED = "in the training data"


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str  # of its last turn
    sampling: Sampling
    max_new_tokens: int
    asked: Conversation
    follows: bool = False  # it is the next call of the session before it
    logged: Sequence[int] = ()  # its reply in the data, if the reader keeps those


@dataclass(frozen=True)
class PromptReader:
    config: Config
    template: Template
    max_positions: int
    # The hashes of what was trained on: see corpus/ledger.py.
    exchanges: Collection[int] = ()
    prompts: Collection[int] = ()
    openings: Collection[int] = ()
    images: ImageReader | None = None
    keeps: bool = False  # a session's logged replies

    def of_files(self, files: Files, tally: Tally) -> list[Prompt]:
        """A source's prompts, or an even spread of them if they exceed evaluate.max_prompts."""
        data = self.config.data
        parser = ConversationParser(data.columns, data.roles, keeps=False, images=self.images)
        read = partial(read_conversations, convert=self._last, tally=tally, parser=parser)
        found = [prompt for path, copy in files for prompt in read(path, copy=copy)]
        count = min(len(found), self.config.evaluate.max_prompts)
        return [found[index * len(found) // count] for index in range(count)]

    def of_session(self, conversations: list[Conversation], tally: Tally) -> list[Prompt]:
        """The prompt of every call in a session, each after its logged history."""
        found = []
        for conversation, turn in ((one, turn) for one in conversations for turn in _calls(one)):
            try:
                found.append(self._convert(conversation, turn))
            except Unusable as problem:
                tally.drop("a held-out session", problem)
        distinct = {prompt_hash(prompt.tokens): prompt for prompt in found}
        logged = dict(self._logged_replies(conversations)) if self.keeps else {}
        return [
            replace(prompt, follows=index > 0, logged=logged.get(key, [])[: prompt.max_new_tokens])
            for index, (key, prompt) in enumerate(distinct.items())
        ]

    def preceded(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt, with a text before the user's first words."""
        if prompt.asked.plain:
            return self._within_context(prompt, self.template.encode(text) + prompt.tokens)
        messages = [*prompt.asked.messages]
        first = next(index for index, one in enumerate(messages) if one["role"] == "user")
        messages[first] = messages[first] | {"content": text + messages[first]["content"]}
        tokens = self.template.prompt(replace(prompt.asked, messages=messages))
        return self._within_context(prompt, tokens)

    def _logged_replies(self, session: list[Conversation]) -> Iterator[tuple[int, list[int]]]:
        """Each reply's tokens, by the hash of its prompt."""
        data = self.config.data_for(self.max_positions).model_copy(update={"replies": "keep"})
        for conversation in session:
            with suppress(Unusable):
                for document in to_documents(self.template, data, conversation):
                    for start, end in reply_bounds(document):
                        tokens = document.tokens
                        yield prompt_hash(tokens[:start]), tokens[start:end].tolist()

    def _last(self, conversation: Conversation) -> Prompt:
        return self._convert(conversation, _calls(conversation)[-1])

    def _convert(self, conversation: Conversation, turn: int) -> Prompt:
        template, most = self.template, self.max_positions
        own = (
            h
            for turns, one in exchanges(conversation)
            if turns.start == turn
            for h in (one.asked, one.said)
        )
        if any(key in self.exchanges for key in own):
            raise Unusable(TRAINED)
        turns = conversation.reply_turns()
        opening, asked = (template.fitted(conversation.before(at)) for at in (turns[0], turn))
        first, tokens = (template.prompt(one, 2 * most) for one in (opening, asked))
        rules, text = template.rules(self.config.evaluate), asked.messages[-1]["content"]
        stated = conversation.sampling | (Stated() if turn == turns[-1] else Stated(schema=""))
        if conversation.plain:  # its first half is the prompt
            first = first[: self.config.data_for(most).longest // 2]
            tokens = tokens[: min(max(most - rules.limit(stated), most // 2), -(-len(tokens) // 2))]
            text = template.decode(tokens)
        # Without its exchanges, a run may have trained on all that follows the first prompt.
        earlier = self.prompts if turn == turns[0] else self.openings
        if prompt_hash(tokens) in self.prompts or prompt_hash(first) in earlier:
            raise Unusable(TRAINED)
        sampling = rules.sampling(stated, conversation.is_request)
        prompt = Prompt(tokens, text, sampling, rules.limit(stated), asked)
        return self._within_context(prompt, tokens)

    def _within_context(self, prompt: Prompt, tokens: list[int]) -> Prompt:
        """The prompt with these tokens, and a reply that ends where the target's context does."""
        if (room := self.max_positions - len(tokens)) < 2:
            raise Unusable("too long", f"the target reads {self.max_positions} tokens")
        return replace(prompt, tokens=tokens, max_new_tokens=min(prompt.max_new_tokens, room))


def _calls(conversation: Conversation) -> list[int]:
    """The turns of a conversation's replies, up to the last one whose history is given."""
    messages, turns = conversation.messages, conversation.reply_turns()
    silent = (n for n, turn in enumerate(turns[:-1]) if not says_something(messages[turn]))
    return turns[: next(silent, len(turns)) + 1]
