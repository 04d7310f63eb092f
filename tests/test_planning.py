"""The config, the cache keys, and the choice of ranks."""

import os
import re
import shutil
from pathlib import Path

import plans
import pytest
from folders import ROOT
from plans import config, experiment

from dflash.checks.target import weight_problems
from dflash.config import TopologyConfig
from dflash.drafter.recipe import choose_schedule
from dflash.errors import UserError
from dflash.planning import hashes
from dflash.planning.hashes import training_code
from dflash.planning.overlays import known_keys, read_config
from dflash.planning.topology import Layout, Rates, target_layout, training_layout
from dflash.training import checkpoints

WORK = ["prepare", "generate", "capture", "train", "evaluate"]


pytestmark = pytest.mark.usefixtures("in_a_folder")


def peak_lr(config):
    return choose_schedule(config).recipe.lr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"step": 1}}, "train.step: unknown key; the nearest known one is train.steps"),
        ({"trian": {}}, "the nearest known one is train"),
        ({"lr": 1}, "the nearest known one is train.lr"),
        ({"train": {"lr": "quick"}}, "train.lr: should be 'auto'"),
        ({"train": {"lr": "nan"}}, "train.lr"),
        ({"topology": {"gpus": True}}, "topology.gpus: should not be true or false"),
        ({"topology": {"node_command": "ssh 'a"}}, "topology.node_command: No closing quotation"),
        ({"train": {"row_slots": 100}}, "multiple of 128"),
        ({**plans.RELEASED, "train": {"row_tokens": 128}}, "must fit in a row"),
        ({"data": {"sources": []}}, "there is no data"),
        ({"train": {"steps": 0}}, "set drafter.init"),
        ({"Train ": {}}, "the nearest known one is train"),
        ({"drafter": {"full_layers": [0], "sliding_window": 0}}, "exceptions to sliding_window"),
        ({"data": {"sources": [{"repo": "a/b"}]}}, "a data set has the keys hub"),
        ({"data": {"columns": {"ask": "q"}}}, "data.columns: should be 'messages', 'prompt'"),
        ({"server": {"url": "http://me:secret@localhost"}}, "DFLASH_API_KEY"),
        ({"server": {"url": ["http://localhost:1", "localhost:2"]}}, "should look like"),
        ({"server": {"url": ["http://localhost:1"] * 3, "concurrency": 4096}}, "lower concurrency"),
        ({"engines": {"llama.cpp": {"comand": "x"}}}, "known one is engines.llama.cpp.command"),
        ({"engines": {"llamacpp": {}}}, "the nearest known one is engines.llama.cpp"),
        ({"engines": {"vllm": {"args": "'a"}}}, "engines.vllm.args: No closing quotation"),
        ({"bench": {"concurrency": [0]}}, "bench.concurrency: should be"),
        ({"bench": {"engine": "sglang"}}, "does not start SGLang"),
        ({"bench": {"plain_url": "http://localhost:1"}}, "set url"),
        ({"name": "../x"}, "it names a folder"),
        ({"name": "cache"}, "it names a folder"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config(**changes)


def test_overlays_stack_and_a_recipe_sets_the_rate():
    Path("mine.yaml").write_text("train: {recipe: paper, steps: '7'}")
    stacked = read_config(
        [ROOT / "config/config.yaml", ROOT / "config/smoke.yaml", Path("mine.yaml")]
    )
    assert (stacked.name, stacked.train.steps, stacked.train.log_every) == ("smoke", 7, 1)
    assert peak_lr(stacked) == 6e-4
    assert peak_lr(config(train={"recipe": "paper", "lr": "1e-3"})) == 1e-3


@pytest.mark.parametrize(
    ("overlay", "lr"),
    [("smoke", 5e-3), ("config", 5e-3), ("smollm2-gpu", 1e-2), ("qwen3-8b", 1e-2)],
)
def test_autos_rate_rises_with_the_step_up_to_the_best_swept(overlay, lr):
    assert peak_lr(read_config([ROOT / f"config/{n}.yaml" for n in ("config", overlay)])) == lr


@pytest.mark.parametrize(
    ("init", "train", "lr"),
    [
        ("", {"lr_share": 0.5}, 5e-3),
        ("earlier", {}, 1e-3),
        ("earlier", {"lr": 4e-3}, 4e-3),
        ("earlier", {"lr": 4e-3, "lr_share": 0.25}, 1e-3),
    ],
)
def test_only_the_recipes_own_rate_is_lowered_unasked_for_fine_tuning(init, train, lr):
    assert peak_lr(config(drafter={"init": init}, train=train)) == lr


@pytest.mark.parametrize(
    ("first", "prompts", "lr"), [("smollm2-gpu", 1229, 2.5e-3), ("qwen3-8b", 25_000, 2.5e-3)]
)
def test_a_refresh_takes_its_text_from_the_first_run_and_half_the_recipes_rate(first, prompts, lr):
    Path("mine.yaml").write_text("drafter: {init: earlier}")
    shipped = [ROOT / f"config/{name}.yaml" for name in ("config", first, "refresh")]
    stacked = read_config([*shipped, Path("mine.yaml")])
    assert (stacked.data.own_prompts, peak_lr(stacked)) == (prompts, lr)


def test_the_8b_overlays_differ_only_in_what_they_train():
    dflash, dspark = (
        read_config([ROOT / "config/config.yaml", ROOT / f"config/{name}.yaml"])
        for name in ("qwen3-8b", "qwen3-8b-dspark")
    )
    own = {"name": True, "drafter": {"architecture", "layers"}, "train": {"recipe"}}
    assert dflash.model_dump(exclude=own) == dspark.model_dump(exclude=own)


def test_a_config_reads_alike_however_it_was_saved():
    text = "name: é\ntarget: {model: m}\ndata:\n  self_prompts: 3\n".replace("é", "x # é")
    found = []
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        found.append(read_config([Path("mine.yaml")]))
    assert found[0] == found[1] == found[2]
    Path("mine.yaml").write_text(text + "data: {seed: 1}")
    with pytest.raises(UserError, match="data is set again on line 5"):
        read_config([Path("mine.yaml")])


def test_a_warm_start_takes_its_shape_and_key_from_the_export(export):
    shutil.copytree(export("dflash2"), "start")
    started = experiment(drafter={"init": "start", "layers": 7})
    drafter = started.config.drafter
    assert (drafter.architecture, drafter.layers, drafter.target_layers) == ("dflash2", 2, [1, 3])
    assert started.start.overrides == ["layers: 2, which replaces drafter.layers: 7"]
    assert peak_lr(started.config) < peak_lr(config())
    shutil.move("start", "results/x/drafter")
    with pytest.raises(UserError, match="would overwrite"):
        experiment(drafter={"init": "results/x/drafter"})
    moved = experiment(name="y", drafter={"init": "results/x/drafter", "layers": 7})
    assert moved.keys == started.keys


def test_every_key_is_documented():
    documented = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "config/README.md").read_text(), re.M)
    assert sorted(key for key in documented if not key.endswith(".yaml")) == sorted(known_keys())


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({"target": {"thinking": True}}, "prepare"),
        ({"target": {"template_variables": {"reasoning_effort": "high"}}}, "prepare"),
        ({"target": {"chat_template": "a.jsonl"}}, "prepare"),
        ({"data": {"max_rows": 9}}, "prepare"),
        ({"data": {"share": 0.5}}, "prepare"),
        ({"data": {"max_copies": 9}}, "prepare"),
        ({"data": {"replies": "keep"}}, "prepare"),
        ({"data": {"columns": {"prompt": "q"}}}, "prepare"),
        ({"server": {"url": "http://localhost:1"}}, "generate"),
        ({"server": {"url": ["http://localhost:1", "http://localhost:2"]}}, "generate"),
        ({"server": {"concurrency": 3}, "train": {"recompute": True}}, None),
        ({"dtype": "bfloat16"}, "generate"),
        ({"data": {"max_new_tokens": 9}}, "generate"),
        ({"drafter": {"target_layers": [1]}}, "capture"),
        ({"drafter": {"block_size": 4}}, "train"),
        ({"seed": 1}, "train"),
        ({"train": {"lr": 1e-3}}, "train"),
        ({"train": {"lr_share": 0.5}}, "train"),
        ({"evaluate": {"sources": ["a.jsonl"]}}, "evaluate"),
        ({"name": "y", "train": {"lr": "1e-2", "log_every": 3, "checkpoint_every": 9}}, None),
        ({"topology": {"mode": "streaming", "drafters": 3, "nodes": 2}}, None),
    ],
)
def test_a_setting_changes_the_keys_from_its_stage_on(changes, first):
    before, after = experiment().keys, experiment(**changes).keys
    changed = [stage for stage in WORK if before[stage] != after[stage]]
    assert changed == (WORK[WORK.index(first) :] if first else [])


@pytest.mark.parametrize("name", ["a.jsonl", "model/config.json"])
def test_keys_follow_a_files_content_and_not_its_time(name):
    before, path = experiment().keys, Path(name)
    path.touch()
    assert experiment().keys == before
    status = path.stat()
    path.write_text("x" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 1))
    assert experiment().keys["prepare"] != before["prepare"]


@pytest.fixture
def source(monkeypatch):
    """A copy of the package, in the place of the one that is hashed."""
    copy = shutil.copytree(ROOT / "dflash", Path("copy/dflash").resolve(), symlinks=True)
    monkeypatch.setattr(hashes, "PACKAGE", copy)
    return copy


@pytest.mark.parametrize(
    ("name", "reruns", "warns"),
    [
        ("training/loop.py", set(), True),
        ("training/validation.py", set(), True),
        ("drafter/loss.py", {"validate", "warmup"}, True),
        (
            "tokens/template.py",
            {"validate", "warmup", "export", "evaluate", "bench", "report"},
            True,
        ),
        ("measure/scoring.py", {"evaluate", "bench", "report"}, False),
        ("measure/load.py", {"evaluate", "bench", "report"}, False),
        ("reporting/pages.py", {"report"}, False),
        ("reporting/card.md.jinja", {"export", "bench", "report"}, False),
    ],
)
def test_new_code_reruns_the_cheap_stages_that_use_it_and_no_costly_one(
    name, reruns, warns, source
):
    before, trained = experiment().keys, training_code()
    with (source / name).open("a") as file:
        file.write("# changed\n")
    after = experiment().keys
    assert {stage for stage in before if before[stage] != after[stage]} == reruns
    assert (training_code() != trained) == warns


def test_a_module_that_has_moved_cannot_drop_out_of_a_hash(source):
    (source / "training/loop.py").rename(source / "training/other.py")
    with pytest.raises(FileNotFoundError, match="loop"):
        training_code()


def test_released_keys_never_change():
    """If they did, users' finished work would no longer be found."""
    released = plans.RELEASED | {"train": plans.RELEASED["train"] | {"lr": 5e-3}}
    assert [experiment(**released).keys[stage] for stage in WORK[:4]] == [
        "fb2f6d78fd3a",
        "16a15055a0f6",
        "ba8e4963ee2d",
        "09de8e79be1a",
    ]


@pytest.mark.parametrize(
    ("began", "held_out", "design", "now"),
    [
        (5e-3, 0, 1, 5e-3),
        (5e-3, 256, 1, 5e-3),
        (1e-3, 256, 1, 1e-3),
        (1e-3, 0, 1, 1e-2),
        (5e-3, 0, 2, 1e-2),
    ],
)
def test_auto_keeps_the_rate_of_a_run_that_the_first_release_began(began, held_out, design, now):
    """256 held out mark the production overlays, which set 1e-3."""
    data = {"sources": [], "self_prompts": 9}
    first = experiment(data=data, train={"lr": began})
    progress = {"spec": {}, "step": 1, "design": design}
    checkpoints.save(first.paths.folder("train"), checkpoints.Checkpoint(progress, {}, {}), 1)
    planned = experiment(data=data, evaluate={"held_out": held_out})
    assert peak_lr(planned.config) == now
    assert (planned.keys["train"] == first.keys["train"]) == (now == began)


def test_a_servers_replies_do_not_depend_on_this_machines_dtype():
    server = {"url": "http://localhost:1"}
    one, other = (experiment(server=server, dtype=dtype).keys for dtype in ("float32", "bfloat16"))
    assert one["generate"] == other["generate"] and one["capture"] != other["capture"]


def test_the_limit_on_dropped_rows_reruns_prepare_alone():
    before, after = experiment().keys, experiment(data={"max_dropped_fraction": 0.9}).keys
    assert [stage for stage in WORK if before[stage] != after[stage]] == ["prepare"]


def test_two_evaluation_files_cannot_share_a_name():
    Path("model/a.jsonl").write_text("two")
    with pytest.raises(UserError, match="both be reported as a"):
        experiment(evaluate={"sources": ["a.jsonl", "model/*.jsonl"]})


@pytest.mark.parametrize(
    ("capture_row", "topology", "split"),
    [
        (5 / 3, {}, (5, 3)),
        (1.2, {}, (5, 3)),  # 4+4 promises less than 10% more
        (0.6, {}, (3, 5)),
        (7.0, {}, (7, 1)),
        (0.6, {"targets": 5}, (5, 3)),
        (0.6, {"drafters": 2}, (6, 2)),
        (0.6, {"gpus": 1, "mode": "streaming"}, (1, 1)),
        (0.6, {"gpus": 0, "mode": "streaming", "targets": 5, "drafters": 3}, (5, 3)),
        (0.6, {"gpus": 4}, (0, 4)),
        (0.6, {"mode": "cached"}, (0, 8)),
    ],
)
def test_the_split(capture_row, topology, split):
    planned = experiment(topology={"gpus": 8} | topology)
    layout = training_layout(
        planned.config.topology,
        planned.gpus,
        planned.streams,
        60,
        Rates(capture_row * 1.04, 1.0, 0.0),
    )
    assert (layout.targets, layout.drafters) == split


def test_generation_uses_every_gpu_and_nccl_needs_one_for_each_drafter():
    assert target_layout(TopologyConfig(targets=5), 8, streams=True, shards=100).targets == 8
    assert [Layout(5, 3, gpus).backend for gpus in (0, 1, 8)] == ["gloo", "gloo", "nccl"]
    assert [Layout(0, 1, 1, 2, alone).backend for alone in (True, False)] == ["gloo", "nccl"]


@pytest.mark.parametrize("name", ["mine.jinja", "model/additional_chat_templates/tool_use.jinja"])
def test_keys_follow_every_template(name):
    Path(name).parent.mkdir(exist_ok=True)
    keys = set()
    for text in ("{{ one }}", "{{ two }}"):
        Path(name).write_text(text)
        keys.add(experiment(target={"chat_template": "mine.jinja"}).keys["train"])
    assert len(keys) == 2


def test_only_what_the_model_loads_is_in_the_keys():
    before = experiment().keys
    for name in ("notes.txt", "trainer_state.json", "convert.py"):
        Path("model", name).write_text("{}")
    assert experiment().keys == before
    for name in ("model.safetensors", "tokenizer.json", "generation_config.json", "merges.txt"):
        Path("model", name).write_text("{}")
        before, keys = experiment().keys, before
        assert before["prepare"] != keys["prepare"]
    Path("model/optimizer.safetensors").touch()
    assert experiment().keys == before
    Path("model/config.json").write_text('{"auto_map": {}}')
    before = experiment().keys
    Path("model/convert.py").write_text("changed")
    assert experiment().keys["prepare"] != before["prepare"]


def test_an_adapter_is_refused_alone_and_beside_its_base():
    before = experiment().keys
    Path("model/adapter_config.json").write_text("{}")
    assert experiment().keys["validate"] != before["validate"]
    assert "adapter: ADAPTER" in next(weight_problems(Path("model")))
    Path("model/config.json").unlink()
    with pytest.raises(UserError, match="holds an adapter"):
        experiment()


@pytest.mark.parametrize("overlay", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_leaves_the_window_and_the_sampling_automatic(overlay):
    config = read_config([ROOT / "config/config.yaml", overlay])
    assert config.drafter.sliding_window == config.data.temperature == "auto" and config.window
