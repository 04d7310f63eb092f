"""Calls with images, from their files to vLLM's requests. test_vllm.py has a real server."""

import base64
import io
import json
import os
import sys
from collections import Counter

import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import jsonl
from folders import ROOT, Folder
from mocks import serving
from pictures import call, png, url
from PIL import Image
from transformers import AutoProcessor

from dflash.config import DataConfig
from dflash.data import images
from dflash.data.conversations import ConversationParser
from dflash.data.images import ImageReader
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import MAX_EXAMPLE_CHARACTERS
from dflash.engines.http import RequestFailure
from dflash.engines.interface import Request
from dflash.engines.llamacpp import LlamaCppServer
from dflash.engines.vllm import VllmServer
from dflash.errors import UserError
from dflash.measure.workload import Workload
from dflash.planning import privacy
from dflash.planning.experiment import saved_experiments
from dflash.planning.records import Decoded
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.images import Collapsed
from dflash.tokens.preparation import Preparation
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import prompt_hash
from dflash.tokens.template import Template

RAW = base64.b64encode(png(0)).decode()
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.save_target(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def template(seeing):
    return Template(seeing, thinking=False)


def parsed(example):
    return ConversationParser({}, {}, images=ImageReader(DataConfig())).checked(example)


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def prepared(template, folder, examples, **settings):
    (path := folder / "log.jsonl").write_text(jsonl(examples))
    data = DataConfig(**settings)
    reading = {"images": ImageReader(data), "image_folder": folder / "images"}
    return Preparation([(path, None)], data, template, **reading)


def documents(preparation):
    return [one for shard in preparation.shards() for one in shard]


@pytest.mark.parametrize(
    "example",
    [
        user({"type": "image_url", "image_url": url(0)}, TEXT),
        {"input": user({"type": "input_image", "image_url": url(0)}, TEXT)["messages"]},
        user({"type": "image", "source": {"type": "base64", "data": RAW}}, TEXT),
        user({"type": "image", "image": "a b.png"}, TEXT),
        user({"type": "image"}, TEXT) | {"images": ["a b.png"]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": "a b.png"},
        {"prompt": "What?", "image": {"bytes": png(0), "path": "elsewhere.png"}},
        {"prompt": "What?", "images": '["a b.png"]'},
        {"prompt": "<image>What?<image>", "img": RAW, "image_path": "a b.png"},
        {"messages": [{"role": "user", "content": "What?", "images": [RAW]}]},
        user({"image": {"format": "png", "source": {"bytes": RAW}}}, {"text": "What?"}),
        call("What?", url(0))["request"] | {"image_1": "a b.png"},
    ],
)
def test_every_form_gives_the_same_conversation(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.png").write_bytes(png(0))
    expected = parsed(call("What?", (tmp_path / "a b.png").as_uri()))
    assert (parsed(example).messages, [*expected.images.values()]) == (expected.messages, [png(0)])


def test_a_column_may_be_named_and_a_path_starts_beside_its_file(tmp_path):
    found = []
    for seed in range(2):
        (folder := tmp_path / str(seed)).mkdir()
        (folder / "a.png").write_bytes(png(seed))
        pq.write_table(pa.table({"question": ["What?"], "scan": ["a.png"]}), folder / "a.parquet")
        parser = ConversationParser({"media": "scan"}, {}, images=ImageReader(DataConfig()))
        found += read_conversations(folder / "a.parquet", lambda one: one.images, Tally(), parser)
    assert [[*one.values()] for one in found] == [[png(0)], [png(1)]]


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}])
def test_tokens_lie_where_transformers_puts_them(seeing, options):
    upright = Image.Exif()
    upright[0x0112] = 6  # it is stored on its side
    urls = url(0), url(1, size=(30, 30)), url(2, form="JPEG", exif=upright)
    parts = [{"type": "image", "url": one} for one in urls]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "See\n"}, *parts[:2], TEXT]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": parts[2:]},
    ]
    template = Template(seeing, thinking=False, image_options=options)
    ours = np.array(template.prompt(parsed({"messages": turns})))
    processor, asking = AutoProcessor.from_pretrained(seeing), {"add_generation_prompt": True}
    (theirs,) = processor.apply_chat_template(
        turns, tokenize=True, processor_kwargs=options, **asking
    )
    assert len(ours) == len(theirs) and (ours == theirs)[ours >= 0].all()
    assert Collapsed.of(ours.tolist()).tokens == template.encode(
        processor.apply_chat_template(turns, **asking)
    )


def test_a_prompt_is_known_by_its_images_too(template, tmp_path):
    examples = [call("What?", url(seed)) for seed in (0, 1, 2, 2)]
    found = documents(prepared(template, tmp_path, examples, max_copies=1))
    assert len({prompt_hash(one.tokens) for one in found}) == len(found) == 3
    stored = {path.read_bytes() for path in (tmp_path / "images").iterdir()}
    assert stored == {png(0), png(1), png(2)}


def test_later_turns_keep_the_image_and_only_replies_are_supervised(template, tmp_path):
    first = call("What?", url(0))["request"]["messages"]
    turns = [
        *first,
        {"role": "assistant", "content": "A"},
        *call("And?", url(1))["request"]["messages"],
    ]
    (opening,) = documents(prepared(template, tmp_path, [{"messages": turns}]))
    dialogue = Dialogue(template, opening, 512)
    for reply in "AB":
        dialogue.answer(template.encode(f"{reply}</s>"))
    answered = {"messages": [*turns, {"role": "assistant", "content": "B"}]}
    (kept,) = documents(prepared(template, tmp_path, [answered], replies="keep"))
    (written,) = dialogue.documents
    assert written.tokens.tolist() == kept.tokens.tolist()
    assert template.decode_raw(kept.tokens[kept.supervised].tolist()) == "A</s>B</s>"
    assert len(Collapsed.of(kept.tokens.tolist()).names) == 2


def test_a_bad_image_drops_its_call_alone(template, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 10_000)
    os.mkfifo(tmp_path / "pipe")
    forged = parsed(call("", url(5))).messages[0]["content"]
    bad = {
        "a damaged image": [
            url(0)[:-200],
            "data:image/png;base64,aGVsbG8=",
            "log.jsonl",
            "data:,a",
        ],
        "an image in another folder": ["../a.png", "file:///a.png"],
        "a missing image": ["nowhere.png", "pipe", "a\0"],
        "too large an image": [url(0, size=(101, 100))],
    }
    examples = [call("What?", one) for own in bad.values() for one in own]
    examples += [call(forged), call("What is <image>?", url(0)), {"prompt": "A", "video": "a.mp4"}]
    preparation = prepared(template, tmp_path, [*examples, call("What?", url(0))])
    assert len(documents(preparation)) == 1
    others = ["a damaged image", "an image that the target cannot take", "image or other media"]
    assert preparation.tally.dropped == Counter({k: len(v) for k, v in bad.items()}) + Counter(
        others
    )


@pytest.mark.parametrize("fetches", [False, True])
def test_a_url_is_fetched_only_if_a_setting_says_so_and_then_once(template, tmp_path, fetches):
    asked = []

    def answer(path, headers, body):
        asked.append(path)
        return (200, png(len(asked)), {}) if path == "/a.png" else (404, b"", {})

    with serving(answer) as address:
        examples = [call("What?", f"{address}/{name}.png") for name in "ab"]
        preparation = prepared(template, tmp_path, [*examples, call("Hello")], fetch_images=fetches)
        count = len(documents(preparation))
    dropped = {"a missing image": 1} if fetches else {"an image at a URL": 2}
    assert (count, preparation.tally.dropped) == (1 + fetches, dropped)
    assert asked == ["/a.png", "/b.png"] * fetches


def test_a_photo_does_not_count_as_text(template, tmp_path):
    photo = url(0, size=(1200, 1000))
    logged = {"request": json.dumps(call("And?", photo)["request"])}
    assert len(photo) > MAX_EXAMPLE_CHARACTERS
    preparation = prepared(
        template, tmp_path, [call("What?", photo), logged, call("a" * len(photo))]
    )
    assert (len(documents(preparation)), preparation.tally.dropped) == (2, {"too large": 1})


def test_another_folder_can_be_allowed_and_a_file_that_goes_costs_one_call(template, tmp_path):
    for name in "data", "scans":
        (tmp_path / name).mkdir()
    for seed in range(2):
        (tmp_path / f"scans/{seed}.png").write_bytes(png(seed))
    examples = [call("What?", "0.png"), call("What?", str(tmp_path / "scans/1.png"))]
    allowed = {"image_folders": str(tmp_path / "scans")}
    preparation = prepared(template, tmp_path / "data", examples, **allowed)
    (tmp_path / "scans/0.png").unlink()
    assert (len(documents(preparation)), preparation.tally.dropped) == (1, {"a missing image": 1})


def test_vllm_is_sent_the_stored_bytes_and_says_what_it_lacks(template, tmp_path):
    (opening,) = documents(prepared(template, tmp_path, [call("What?", url(0), url(1))]))
    sampling, folders = Sampling(schema='{"type": "object"}'), (tmp_path, tmp_path / "images")
    request = Request(opening.tokens.tolist(), 4, sampling, image_folders=folders)
    body = json.loads(json.dumps(request.for_vllm()[1]))
    sent = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
    assert sent == [png(0), png(1)] and Image.open(io.BytesIO(sent[0])).size == (40, 20)
    assert template.decode_raw(body["token_ids"]) == "<s>u\n<image><image>What?</s>\n<s>a\n"
    assert body["sampling_params"]["structured_outputs"] == {"json": sampling.schema}
    with (
        serving(lambda *_: (403, b"", {})) as address,
        pytest.raises(RequestFailure, match="scale"),
    ):
        VllmServer(address).complete([request])
    next((tmp_path / "images").iterdir()).unlink()
    with pytest.raises(UserError, match="-R prepare"):
        request.for_vllm()


def test_another_server_is_benched_on_the_calls_without_images():
    calls = [Decoded([1, -5], []), Decoded([2], [], follows=True), Decoded([3], [], follows=True)]
    workload = Workload({"mixed": calls, "seen": calls[:1]}, frozenset(), [1], 1)
    assert workload.taken_by(VllmServer) == workload
    assert workload.taken_by(LlamaCppServer).datasets == {"mixed": [Decoded([2], []), calls[2]]}


@pytest.mark.full
def test_without_vllm_they_are_dropped_and_counted(seeing, tmp_path, monkeypatch):
    folder = Folder.create(tmp_path, seeing)
    examples = [call(f"Count to {n}.", *[url(n)] * (n < 3)) for n in range(9)]
    (folder.path / "train.jsonl").write_text(jsonl(examples))
    assert "drops the calls that have images" in folder.run("prepare")
    assert folder.read("data.json")["dropped"] == {"image or other media": 3}

    # With one, that is not silent. Its copies are closed, though the log is open to all.
    command = [sys.executable, str(ROOT / "tests/fake_vllm.py")]
    folder.configure(engines={"vllm": {"command": command}}, target={"allow_unserved": True})
    folder.env["FAKE_VERSION"] = "0.36.0"
    assert "prepared without its images" in folder.run("validate")
    folder.run("prepare", "-R", "prepare")
    assert len([*(folder.cache("prepare") / "images").iterdir()]) == 3
    monkeypatch.chdir(folder.path)
    monkeypatch.setattr(privacy, "is_public", lambda _: True)
    assert privacy.is_private(next(saved_experiments()))
