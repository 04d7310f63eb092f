"""Reading an evaluation source into prompts that were not trained on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from dflash.config import Config
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.messages import says_something
from dflash.data.reader import Tally, read_conversations
from dflash.data.requests import Stated
from dflash.data.values import Unusable
from dflash.sources import Source
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import prompt_hash
from dflash.tokens.template import Template


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str  # of its last turn
    sampling: Sampling
    max_new_tokens: int
    asked: Conversation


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

    def preceded(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt, with a text before the user's first words."""
        if prompt.asked.plain:
            return self._within_context(prompt, self.template.encode(text) + prompt.tokens)
        messages = [*prompt.asked.messages]
        first = next(index for index, one in enumerate(messages) if one["role"] == "user")
        messages[first] = messages[first] | {"content": text + messages[first]["content"]}
        tokens = self.template.prompt(replace(prompt.asked, messages=messages))
        return self._within_context(prompt, tokens)

    def _convert(self, conversation: Conversation) -> Prompt:
        template, most = self.template, self.max_positions
        opening, asked = _questions(conversation := template.fitted(conversation))
        first, tokens = (template.prompt(one, 2 * most) for one in (opening, asked))
        rules, text = template.rules(self.config.evaluate), asked.messages[-1]["content"]
        is_last = len(asked.messages) == conversation.reply_turns()[-1]
        stated = conversation.sampling | (Stated() if is_last else Stated(schema=""))
        if conversation.plain:  # its first half is the prompt
            first = first[: self.config.data_for(most).longest // 2]
            tokens = tokens[: min(max(most - rules.limit(stated), most // 2), -(-len(tokens) // 2))]
            text = template.decode(tokens)
        # Training may have rewritten all that follows the first prompt.
        if prompt_hash(first) in self.trained or prompt_hash(tokens) in self.trained:
            raise Unusable("in the training data")
        prompt = Prompt(tokens, text, rules.sampling(stated), rules.limit(stated), asked)
        return self._within_context(prompt, tokens)

    def _within_context(self, prompt: Prompt, tokens: list[int]) -> Prompt:
        """The prompt with these tokens, and a reply that ends where the target's context does."""
        if (room := self.max_positions - len(tokens)) < 2:
            raise Unusable("too long", f"the target reads {self.max_positions} tokens")
        return replace(prompt, tokens=tokens, max_new_tokens=min(prompt.max_new_tokens, room))


def _questions(conversation: Conversation) -> tuple[Conversation, Conversation]:
    """The conversation up to its first reply, and up to the last one whose history is given."""
    messages, turns = conversation.messages, conversation.reply_turns()
    last = next((turn for turn in turns[:-1] if not says_something(messages[turn])), turns[-1])
    return conversation.before(turns[0]), conversation.before(last)
