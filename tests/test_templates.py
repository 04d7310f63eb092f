"""Reasoning, markers and stop tokens, under templates with the habits of real ones."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import chats
import pytest
import templates as grid
import tiny
from chats import INPUTS, chat, jsonl, prepared, rewritten, shown
from transformers import AutoTokenizer

from dflash.config import DataConfig, TargetConfig
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.tokens import prefixes
from dflash.tokens.documents import to_documents
from dflash.tokens.spans import UNTHOUGHT
from dflash.tokens.template import Template

KEEP = DataConfig(replies="keep", max_length=10**6)
MADE_UP = sorted(INPUTS.glob("templates/*.jinja"))
REAL = Path(__file__).parent.parent / ".venv/trl/trl/chat_templates"
THOUGHT = [grid.U1, grid.M1]
# Like GLM's: the next role's marker is the stop token.
NEXT_ROLE = (
    (INPUTS / "templates/next_role_is_the_stop.jinja")
    .read_text()
    .replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}",
    )
)


@pytest.fixture
def like(tmp_path):
    def load(name, thinking=True):
        source = name if "{" in name else (INPUTS / f"templates/{name}.jinja").read_text()
        return grid.build(source, tmp_path / "tokenizer", thinking)

    return load


def spans(template, messages, left_out=None):
    conversation = ConversationParser({}, {}).conversation({"messages": messages})
    text = "".join(shown(template, to_documents(template, KEEP, conversation, left_out)))
    return [piece.partition("»")[0] for piece in text.split("«")[1:]]


@pytest.mark.parametrize("path", MADE_UP, ids=lambda path: path.stem)
def test_no_document_is_wrong_and_none_is_dropped_that_can_be_shown(path):
    verdicts = grid.judge(path, verbose=True)
    assert verdicts["right"] >= 22 and not verdicts["wrong"] + verdicts["dropped"]


@pytest.mark.full
def test_the_same_under_real_templates():
    if not REAL.exists():
        pytest.skip("`make test-full` fetches them")
    verdicts = sum((grid.judge(path, verbose=True) for path in REAL.glob("*.jinja")), Counter())
    assert verdicts["right"] > 5000 and not verdicts["wrong"] + verdicts["dropped"]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("prompt_opens_thought", THOUGHT, "Muse1\n</think>\n\nSay1<|im_end|>"),
        ("prompt_opens_thought", chat("Q", "Muse</think>Say"), "Muse</think>Say<|im_end|>"),
        ("prompt_opens_thought", chat("Q", "Say"), "\n</think>\n\nSay<|im_end|>"),
        ("thought_only_beside_calls", THOUGHT, "<|channel>Muse1<channel|>Say1<|im_end|>"),
        ("inline_thought_not_split", grid.CHATS["inline"], "Muse1</think>Say1<|im_end|>"),
        ("call_thought_hidden_later", grid.CHATS["inline"], "<|notes|>Muse1<|say|>Say1<|im_end|>"),
        ("next_role_is_the_stop", chat("Q", "A"), "A<|user|>"),
        ("content_must_be_parts", chat("Q", "A"), "A<|im_end|>"),
        ("answer_closed_by_marker", chat("Q", "A"), "A<|done|><|im_end|>"),
        ("effort_variable", chat("Q", "A<|im_end|>\n"), "A<|im_end|>"),
    ],
)
def test_the_span_is_what_the_target_would_have_written(name, messages, expected, like):
    assert spans(like(name), messages) == [expected]


def test_markers_that_nobody_has_heard_of(like):
    source = (INPUTS / "templates/prompt_opens_thought.jinja").read_text()
    template = like(source.replace("</think>", "<|aha|>").replace("<think>", "<|hmm|>"))
    assert spans(template, THOUGHT) == ["Muse1\n<|aha|>Say1<|im_end|>"]


def test_spans_around_calls(like):
    template = like("call_thought_hidden_later")
    _, documents = prepared(template, INPUTS / "layouts/call_with_reasoning.jsonl")
    last = "«<|notes|>That is ten past six.<|say|>At ten past six.<|im_end|>»"
    assert shown(template, documents)[-1].endswith(last)
    call, answer = spans(like(NEXT_ROLE), [grid.U1, *grid.calling(1), grid.A1])
    assert call.endswith('"Arg0"}}<|observation|>') and answer == "Say1<|user|>"
    assert spans(like("pythonic_calls"), [grid.U1, *grid.calling(1)]) == [
        "tide(city='Arg0')<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        ("first_call_only", grid.CHATS["calls"], "parallel calls"),
        ("effort_variable", chat("Q", "End with <|im_end|>, and"), "a stop token inside a reply"),
        ("prompt_opens_thought", chat("Q", "<think>Half a tho"), "a thought is not closed"),
        ("prompt_opens_thought", chat("Q", "<think>a</think><think>b</think>c"), "two thoughts"),
        (
            tiny.TEMPLATE.replace("m.content", "m.content[:30]"),
            chat("Q", "A long reply. " * 9),
            "loses",
        ),
    ],
)
def test_what_fails_the_check_is_dropped(name, messages, reason, like):
    with pytest.raises(Unusable, match=reason):
        spans(like(name), messages)


def test_reasoning_that_the_target_would_not_write_is_counted(like):
    for template in (like("inline_thought_not_split", thinking=False), like("effort_variable")):
        left_out = Counter()
        assert spans(template, THOUGHT, left_out) == ["Say1<|im_end|>"]
        assert left_out == {UNTHOUGHT: 1}


@pytest.mark.parametrize("thinking", [False, True])
def test_only_an_answer_is_sent_back(thinking, like, tmp_path):
    asked, template = Conversation(chat("Q", "old", "R")), like("prompt_opens_thought", thinking)
    for reply in ("Half a tho", "Half a tho<|im_end|>"):
        assert len(rewritten(template, asked, [reply], tmp_path)) == 1
    _, second = rewritten(template, asked, ["Hm.</think>\n\nHalf an ans", "B"], tmp_path)
    assert "assistant\nHalf an ans<|im_end|>" in second
    (whole,) = rewritten(
        like("answer_closed_by_marker"), asked, ["A<|done|><|im_end|>", "B"], tmp_path
    )
    assert "«A<|done|><|im_end|>»<|im_start|>user\nR" in whole


def test_a_document_starts_with_exactly_the_servers_tokens(tmp_path):
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path)
    template = Template(tmp_path, False)
    (document,) = prepared(template, INPUTS / "layouts/reply_opens_with_blank_line.jsonl")[1]
    asked = chat("Name a tree with white bark.")
    prompt = template.tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert document.tokens[~document.supervised].tolist() == prompt
    assert template.decode_raw(document.tokens[document.supervised]) == "\n\nThe birch.<|im_end|>"


def test_a_rows_variables_win_over_the_setting(like, tmp_path):
    like("effort_variable")
    settings = TargetConfig(model="x", template_variables={"reasoning_effort": "high"})
    template = Template.load(tmp_path / "tokenizer", settings)
    own = {"reasoning_effort": "low", "chat_template": "x", "tokenize": True}
    rows = [{}, {"chat_template_kwargs": own}, {"reasoning_effort": "least"}]
    (tmp_path / "rows").write_text(jsonl(row | {"messages": chat(*"QARB")} for row in rows))
    for replies in ("keep", "generate"):
        _, documents = prepared(template, tmp_path / "rows", replies=replies)
        assert [text.split("<")[1].split()[-1] for text in shown(template, documents)] == [
            "high",
            "low",
            "least",
        ]
    assert json.loads(documents[1].conversation)["variables"] == {"reasoning_effort": "low"}


def test_where_a_template_may_be(tmp_path):
    def prompt(**settings):
        template = Template.load(tmp_path, TargetConfig(model="x", **settings))
        return template.render(Conversation(chat("Q")))

    tiny.tokenizer(None).save_pretrained(tmp_path)
    shutil.copy(INPUTS / "templates/chat_template.json", tmp_path)
    assert prompt() == "<s>user\nQ</s><s>assistant\n"
    tiny.tokenizer(
        {"default": tiny.TEMPLATE, "terse": "{{ messages[0].content }}?"}
    ).save_pretrained(tmp_path)
    assert (prompt(), prompt(chat_template="terse")) == ("<s>u\nQ</s>\n<s>a\n", "Q?")
    assert prompt(chat_template=str(tmp_path / "additional_chat_templates/terse.jinja")) == "Q?"
    assert prompt(chat_template="{{ messages[0].content }}!") == "Q!"
    with pytest.raises(UserError, match=r"own: default, terse\. It is now 'gone\.jinja'"):
        prompt(chat_template="gone.jinja")
    with pytest.raises(UserError, match="cannot show a user's message"):
        prompt(chat_template="{{ bos_token }}")


NUMBERED = tiny.TEMPLATE.replace("{{ m.role[0] }}", "{{ m.role[0] }}{{ loop.index }}").replace(
    "<s>a\n", "<s>a{{ messages | length + 1 }}\n"
)


def long_chat(seed, calls):
    rng, messages = random.Random(seed), []
    while len(messages) < 90:
        messages.append(grid.turn("user", f"Ask{len(messages)}"))
        for _ in range(rng.choice([0, 0, 1, 9]) * calls):
            messages += grid.calling(1, rng.choice(["", "Muse"]))
        messages.append(grid.turn("assistant", f"Say{len(messages)}", rng.choice(["", "Muse"])))
    return Conversation(messages, grid.TOOLS * calls)


@pytest.mark.parametrize(
    ("name", "calls"),
    [(chats.OBJECT_ARGUMENTS, True), ("call_thought_hidden_later", True), (NUMBERED, False)],
    ids=["recent thoughts", "hidden later", "numbered"],
)
def test_windows_change_no_document(name, calls, like, monkeypatch):
    template, conversations = like(name), [long_chat(seed, calls) for seed in range(3)]
    quick = [shown(template, to_documents(template, KEEP, one)) for one in conversations]
    monkeypatch.setattr(prefixes, "WHOLE_UP_TO", 10**6)
    assert quick == [shown(template, to_documents(template, KEEP, one)) for one in conversations]


def test_the_work_is_linear_in_the_turns(like, monkeypatch):
    template, work = like(tiny.TEMPLATE, thinking=False), Counter()
    render, encode = template.render, template.encode
    monkeypatch.setattr(
        template, "render", lambda c, **k: work.update(turns=len(c.messages)) or render(c, **k)
    )
    monkeypatch.setattr(
        template, "encode", lambda text: work.update(text=len(text)) or encode(text)
    )
    (document,) = to_documents(template, KEEP, Conversation(chat(*"ab" * 1000)))
    assert document.supervised.sum() == 2000
    assert work["turns"] < 20 * 2000 and work["text"] < 9 * len(document.tokens)
