"""From an evaluation source to prompts that were not trained on."""

from collections.abc import Collection
from dataclasses import dataclass

from dflash.config import Config
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.messages import says_something
from dflash.data.reader import Tally, read_conversations
from dflash.data.shards import prompt_hash
from dflash.data.template import Template
from dflash.data.values import Unusable
from dflash.sources import Source


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str  # of its last turn


def read_prompts(
    config: Config,
    template: Template,
    source: Source,
    tally: Tally,
    trained: Collection[int],  # the `prompt_hash` of every prompt in the training data
    max_positions: int,
) -> list[Prompt]:
    """If there are more than evaluate.max_prompts, an even spread of them."""
    settings, data = config.evaluate, config.data
    room = max_positions - settings.max_new_tokens

    def convert(conversation: Conversation) -> Prompt:
        opening, asked = _questions(template.fitted(conversation))
        first, tokens = (template.prompt(one, 2 * max_positions) for one in (opening, asked))
        text = asked.messages[-1]["content"]
        if conversation.plain:  # its first half is the prompt
            first, tokens = first[: data.max_length // 2], tokens[: min(room, -(-len(tokens) // 2))]
            text = template.decode(tokens)
        # Training may have rewritten all that follows the first prompt.
        if prompt_hash(first) in trained or prompt_hash(tokens) in trained:
            raise Unusable("in the training data")
        if len(tokens) > room:
            raise Unusable("too long", "the target has no room for evaluate.max_new_tokens more")
        return Prompt(tokens, text)

    parser = ConversationParser(data.columns, data.roles, keeps=False)
    found = [p for path in source.files() for p in read_conversations(path, convert, tally, parser)]
    count = min(len(found), settings.max_prompts)
    return [found[index * len(found) // count] for index in range(count)]


def _questions(conversation: Conversation) -> tuple[Conversation, Conversation]:
    """Up to the first reply, and up to the last one whose history is given."""
    messages, turns = conversation.messages, conversation.reply_turns()
    last = next((turn for turn in turns[:-1] if not says_something(messages[turn])), turns[-1])
    return conversation.before(turns[0]), conversation.before(last)
