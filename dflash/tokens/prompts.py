"""Reading an evaluation source into prompts that were not trained on."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from dflash.config import Config
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.messages import says_something
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import Unusable
from dflash.sources import Source
from dflash.tokens.shards import prompt_hash
from dflash.tokens.template import Template


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str  # of its last turn


@dataclass(frozen=True)
class PromptReader:
    config: Config
    template: Template
    max_positions: int
    trained: Collection[int] = ()  # the `prompt_hash` of every prompt in the training data

    def of_source(self, source: Source, tally: Tally) -> list[Prompt]:
        """A source's prompts, or an even spread of them if they exceed evaluate.max_prompts."""
        parser = ConversationParser(self.config.data.columns, self.config.data.roles, keeps=False)
        read = partial(read_conversations, convert=self._convert, tally=tally, parser=parser)
        found = [prompt for path in source.files() for prompt in read(path)]
        count = min(len(found), self.config.evaluate.max_prompts)
        return [found[index * len(found) // count] for index in range(count)]

    def of_conversations(self, conversations: list[Conversation], tally: Tally) -> list[Prompt]:
        found = []
        for one in conversations:
            try:
                found.append(self._convert(one))
            except Unusable as problem:
                tally.drop("a held-out conversation", problem)
        return found

    def _convert(self, conversation: Conversation) -> Prompt:
        template, most = self.template, self.max_positions
        room = most - self.config.evaluate.max_new_tokens
        opening, asked = _questions(template.fitted(conversation))
        first, tokens = (template.prompt(one, 2 * most) for one in (opening, asked))
        text = asked.messages[-1]["content"]
        if conversation.plain:  # its first half is the prompt
            first = first[: self.config.data.max_length // 2]
            tokens = tokens[: min(room, -(-len(tokens) // 2))]
            text = template.decode(tokens)
        # Training may have rewritten all that follows the first prompt.
        if prompt_hash(first) in self.trained or prompt_hash(tokens) in self.trained:
            raise Unusable("in the training data")
        if len(tokens) > room:
            raise Unusable("too long", "the target has no room for evaluate.max_new_tokens more")
        return Prompt(tokens, text)


def _questions(conversation: Conversation) -> tuple[Conversation, Conversation]:
    """The conversation up to its first reply, and up to the last one whose history is given."""
    messages, turns = conversation.messages, conversation.reply_turns()
    last = next((turn for turn in turns[:-1] if not says_something(messages[turn])), turns[-1])
    return conversation.before(turns[0]), conversation.before(last)
