"""Data sets and models on the hub, against a mock of it."""

import re
from pathlib import Path

import plans
import pytest
from huggingface_hub import constants
from mocks import serving

from dflash.checks.data import file_problems
from dflash.data.reader import Tally, read_conversations
from dflash.errors import UserError
from dflash.sources import model_folder

pytestmark = pytest.mark.usefixtures("in_a_folder")

COMMITS = {"main": "a" * 40, "old": "b" * 40}
SUBSETS = [
    {"config_name": "easy", "data_files": [{"split": "train_sft", "path": "easy/part-*"}]},
    {"config_name": "hard", "data_files": "hard.csv"},
    {"config_name": "top", "data_files": "./*.csv"},
    {"config_name": "deep", "data_dir": "./easy/", "data_files": "**.zst"},
]
DATA_SETS = {
    "named": (["README.md", "data/train-0.csv", "data/train-1.csv", "data/test-0.csv"], None),
    "declared": (["easy/part-0.csv", "easy/a/b.csv.zst", "hard.csv"], {"configs": SUBSETS}),
    "own": (["en/train.csv", "en/holdout-1.csv", "de/holdout-1.csv"], None),
    "bare": (["dataset_infos.json", "latest.csv"], None),
    "large": ([f"train-{n:04}.csv" for n in range(1200)], None),
}
MODEL = ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]
MODEL += ["hf_quant_config.json", "mask_embedding.pt"]
UNWANTED = ["consolidated.safetensors", "original/params.json"]


def answer(path, headers, body):
    if "gated" in path:
        return 403, {}, {"X-Error-Code": "GatedRepo"}
    if match := re.fullmatch(r"/api/datasets/us/(\w+)/revision/(\w+)", path.split("?")[0]):
        if match[2] not in COMMITS:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        names, card = DATA_SETS[match[1]]
        siblings = [{"rfilename": name} for name in names[:1000]]
        return (
            200,
            {"id": match[1], "sha": COMMITS[match[2]], "siblings": siblings, "cardData": card},
            {},
        )
    if match := re.match(r"/api/(datasets|models)/us/(large|model)/tree/", path):
        names = DATA_SETS["large"][0] if match[2] == "large" else MODEL + UNWANTED
        return (
            200,
            [
                {"type": "file", "path": n, "size": len(n) + 10, "oid": f"{abs(hash(n)):040}"}
                for n in names
            ],
            {},
        )
    if path.startswith("/api/models/us/model"):
        siblings = [{"rfilename": name} for name in MODEL + UNWANTED]
        return 200, {"id": "us/model", "sha": COMMITS["main"], "siblings": siblings}, {}
    if match := re.fullmatch(r"(?:/datasets/us/\w+|/us/model)/resolve/(\w+)/(.*)", path):
        text = f"prompt\n{match[1][0]} {match[2]}\n"
        return 200, text.encode(), {"X-Repo-Commit": match[1], "ETag": f'"{abs(hash(text))}"'}
    return 404, {}, {"X-Error-Code": "RepoNotFound"}


@pytest.fixture(autouse=True)
def asked(tmp_path, monkeypatch):
    paths = []
    with serving(lambda path, *rest: paths.append(path) or answer(path, *rest)) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield paths


def planned(**source):
    return plans.experiment(data={"sources": [source]})


@pytest.mark.parametrize(
    ("source", "prompts"),
    [
        ({"hub": "us/named"}, ["a data/train-0.csv", "a data/train-1.csv"]),
        ({"hub": "us/named", "split": "test", "revision": "old"}, ["b data/test-0.csv"]),
        ({"hub": "us/declared", "subset": "easy", "split": "train_sft"}, ["a easy/part-0.csv"]),
        ({"hub": "us/declared", "subset": "hard"}, ["a hard.csv"]),
        ({"hub": "us/declared", "subset": "top"}, ["a hard.csv"]),
        ({"hub": "us/declared", "subset": "deep"}, ["a easy/a/b.csv.zst"]),
        ({"hub": "us/own", "subset": "en", "split": "holdout"}, ["a en/holdout-1.csv"]),
        ({"hub": "us/bare"}, ["a latest.csv"]),
    ],
)
def test_a_split_at_a_revision(source, prompts):
    (found,) = planned(**source).sources
    rows = [row for path in found.files() for row in read_conversations(path, vars, Tally())]
    assert [row["messages"][0]["content"] for row in rows] == prompts


def test_the_key_follows_the_commit_and_the_hub_is_asked_once(asked):
    first = planned(hub="us/named").keys
    asked.clear()
    assert planned(hub="us/named").keys == first and not asked
    assert planned(hub="us/named", revision="old").keys["prepare"] != first["prepare"]


@pytest.mark.parametrize("lost", [["memory.json"], ["pins.json"], ["memory.json", "pins.json"]])
def test_a_branch_keeps_its_commit_whichever_file_is_lost(lost, monkeypatch):
    first = planned(hub="us/named")
    first.save()
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    monkeypatch.setitem(COMMITS, "a" * 40, "a" * 40)
    for name in lost:
        Path("results/cache", name).write_text('{"ver')
    assert planned(hub="us/named").keys == first.keys


def test_a_wrong_split_or_subset_lists_the_right_ones():
    with pytest.raises(UserError, match="one that it has: train, test"):
        planned(hub="us/named", split="dev")
    with pytest.raises(UserError, match="one of: easy, hard"):
        planned(hub="us/declared")


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"target": {"model": "us/gated"}}, "It is gated: accept its terms.*hf auth login"),
        ({"target": {"model": "/models/mistyped"}}, "is no id on the hub. Check the path"),
        ({"target": {"model": "us/gone"}}, "target.model: us/gone.*Check the name.*hf auth login"),
        ({"drafter": {"init": "us/gone@v2"}}, "drafter.init: us/gone.*revision v2"),
        ({"data": {"sources": {"hub": "us/named", "revision": "new"}}}, "no such revision"),
    ],
)
def test_what_the_hub_does_not_give_is_left_for_validate_to_list(changes, remedy):
    (problem,) = plans.experiment(**changes).unresolved.values()
    assert re.search(remedy, problem)


def test_a_missing_evaluation_set_leaves_the_keys_of_training():
    before, after = plans.experiment(), plans.experiment(evaluate={"sources": {"hub": "us/gated"}})
    changed = {stage for stage in before.keys if before.keys[stage] != after.keys[stage]}
    assert changed == {"validate", "evaluate", "bench", "report"}


def test_a_large_split_is_listed_whole_and_validate_fetches_one_file(asked):
    experiment = planned(hub="us/large")
    assert len(experiment.sources[0].paths) == 1200
    assert not list(file_problems(experiment, images=False))
    assert len({path for path in asked if "/resolve/" in path}) == 1


def test_a_model_comes_with_its_named_templates_and_one_copy_of_its_weights():
    folder = model_folder("us/model", COMMITS["main"])
    assert {str(p.relative_to(folder)) for p in folder.rglob("*.*")} == set(MODEL)
