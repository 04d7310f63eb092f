"""Working folders, in which tests run the workflow as a user does."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

ROOT = Path(__file__).parent.parent
MARKUP = "=1+1</p><img src=x.png><script>document.title='ran'</script>&amp;"


class Folder:
    def __init__(self, path, code=ROOT):
        self.path, self.home = path, path / "results" / "tiny"
        (path / "tmp").mkdir(parents=True, exist_ok=True)
        places = [str(code), str(ROOT / "tests" / "hooks"), os.getenv("PYTHONPATH")]
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, places)),
            "TMPDIR": str(path / "tmp"),
        }

    @classmethod
    def create(cls, path, target):
        """With a tiny experiment as its default config."""
        folder = cls(path)
        shutil.copytree(ROOT / "workflow", path / "workflow")
        shutil.copytree(ROOT / "config", path / "config")
        return folder.make_tiny(target)

    def make_tiny(self, target):
        self.write_prompts("train.jsonl", [f"Count to {n}." for n in range(300)])
        self.write_prompts("held.jsonl", ["Count to 7.", MARKUP, "Count to 555.", "Hi!"])
        self.configure(
            name="tiny",
            dtype="float32",
            target={"model": str(target)},
            data={
                "sources": ["train.jsonl"],
                "self_prompts": 20,
                "self_prompt_tokens": 6,
                "openers": ["Count"],
                "max_new_tokens": 32,
                "max_length": 128,
            },
            drafter={"layers": 2, "block_size": 8},
            train={
                "steps": 24,
                "rows_per_step": 4,
                "row_tokens": 128,
                "row_slots": 128,
                "log_every": 1,
                "validate_every": 10,
                "checkpoint_every": 4,
            },
            topology={"gpus": 0},
            evaluate={"sources": ["held.jsonl"], "max_new_tokens": 24},
        )
        return self

    def copy(self, path, code=ROOT):
        shutil.copytree(self.path, path, symlinks=True)
        return Folder(path, code)

    def write_prompts(self, name, prompts):
        (self.path / name).write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))

    def configure(self, **changes):
        path = self.path / "config" / "config.yaml"
        config = yaml.safe_load(path.read_text())
        for key, value in changes.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        path.write_text(yaml.safe_dump(config))

    def start(self, *words):
        self.screen = self.path / f"screen-{time.monotonic_ns()}.txt"
        command = [
            sys.executable,
            "-m",
            "snakemake",
            *words,
            "--cores",
            "1",
        ]  # tests run side by side
        with self.screen.open("w") as screen:
            return subprocess.Popen(
                command,
                cwd=self.path,
                env=self.env,
                stdout=screen,
                stderr=screen,
                start_new_session=True,
            )

    def run(self, *words, fails=False, seconds=600):
        """Gives what was printed."""
        code = self.start(*words).wait(seconds)
        assert bool(code) == fails, self.screen.read_text()
        return self.screen.read_text()

    def rules(self, *words):
        """The rules that a run executes, or with -n would execute."""
        return set(re.findall(r"^(?:local)?rule (\w+):", self.run(*words), re.M)) - {"all"}

    def cache(self, stage):
        (folder,) = self.path.glob(f"results/cache/{stage}-*")
        return folder

    def forget(self, *stages):
        for stage in stages:
            shutil.rmtree(self.cache(stage))

    def read(self, name):
        return json.loads((self.home / name).read_text())

    def record(self, stage):
        return json.loads((self.cache(stage) / "record.json").read_text())

    def metrics(self):
        return [json.loads(line) for line in (self.home / "metrics.jsonl").read_text().splitlines()]

    def assert_trained_like(self, other):
        for key in ("step", "loss", "val_acceptance_length"):
            ours, theirs = ([line.get(key, 0) for line in f.metrics()] for f in (self, other))
            assert ours == pytest.approx(theirs, rel=1e-4 if key == "loss" else 0.02)

    def processes(self):
        """Those that were started from this folder's runs, and live."""
        found = psutil.process_iter(["environ", "status"])
        mine = [p for p in found if (p.info["environ"] or {}).get("TMPDIR") == self.env["TMPDIR"]]
        return [process for process in mine if process.info["status"] != psutil.STATUS_ZOMBIE]

    def rank(self, name):
        log = (self.home / "logs" / "train.log").read_text()
        return psutil.Process(int(re.findall(rf"Started {name} \(process (\d+)", log)[-1]))

    def assert_tidy(self):
        assert not self.processes()
        assert not list(self.path.glob("tmp/dflash-*"))
        assert not list(self.path.glob("results/**/*.partial"))
        assert not list(self.path.glob("results/cache/ranks"))

    def trap(self, pattern):
        """Make the next process that finishes a matching file pause just before it does."""
        (self.path / "trap").write_text(pattern)

    def wait_for_trap(self, run):
        sprung = self.path / "sprung"
        wait_until(lambda: sprung.exists() or run.poll() is not None, 300)
        assert sprung.exists(), self.screen.read_text()

    def kill_at(self, pattern):
        """Start a run, and kill all of its processes at that moment. See `trap`."""
        self.trap(pattern)
        run = self.start()
        self.wait_for_trap(run)
        for process in self.processes():
            process.kill()
        run.wait()
        self.release()

    def release(self):
        (self.path / "sprung").unlink()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.05)
