"""Other topologies, and failures. Each run really trains, and must match the unbroken one."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from folders import wait_until

from dflash.training import checkpoints

STREAMING = {"mode": "streaming", "targets": 1, "drafters": 2}


@contextmanager
def spool_sizes(folder):
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            with suppress(FileNotFoundError):
                files = list(folder.path.glob("tmp/dflash-spool-*/*"))
                sizes.append(sum(file.stat().st_size for file in files))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()


def test_five_plus_three_within_the_spools_limit(untrained, unbroken):
    limit = 400_000  # three rows, where a step has four
    topology = {"mode": "streaming", "targets": 5, "drafters": 3, "spool_gib": limit / 2**30}
    untrained.configure(topology=topology)
    untrained.forget("capture")
    with spool_sizes(untrained) as sizes:
        untrained.run("train")
    untrained.assert_trained_like(unbroken)
    untrained.assert_tidy()
    assert limit / 3 < max(sizes) <= limit
    assert not list(untrained.cache("capture").glob("*.arrow"))
    sides = untrained.record("train")["sides"]
    assert [side["ranks"] for side in sides.values()] == [5, 3]
    assert all(side["busy_seconds"] > 0 and side["waiting_seconds"] > 0 for side in sides.values())


@pytest.mark.full
def test_cached_on_three_ranks(untrained, unbroken):
    untrained.configure(topology={"targets": 2, "drafters": 3})
    untrained.forget("generate", "capture")
    untrained.run("train")
    untrained.assert_trained_like(unbroken)
    ranks = [untrained.record(stage)["topology"] for stage in ("generate", "capture", "train")]
    assert [text.split(" rank")[0] for text in ranks] == ["2 target", "2 target", "3 drafter"]


@pytest.mark.full
def test_two_nodes(untrained, unbroken):
    untrained.configure(topology=STREAMING | {"drafters": 2, "nodes": 2})
    assert "on each of 2 nodes" in untrained.run("train")
    untrained.assert_trained_like(unbroken)
    untrained.assert_tidy()


@pytest.mark.full
def test_nodes_started_by_a_command_in_a_folder_with_an_odd_name(unbroken, tmp_path):
    folder = unbroken.copy(tmp_path / "my földer")
    folder.forget("train")
    folder.env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_TOKEN": "hf_a secret", "NCCL_DEBUG": "WARN"}
    login = " ".join(f"{name}='{folder.env[name]}'" for name in ("PATH", "PYTHONPATH", "TMPDIR"))
    as_ssh = f"env -i NODE={{node}} {login} sh -c"
    folder.configure(topology={"nodes": 2, "node_command": as_ssh})
    run = folder.start("train")
    log = folder.home / "logs/train.log"
    wait_until(lambda: log.exists() and "Started drafter rank 1" in log.read_text(), 300)
    given = folder.rank("drafter rank 1").environ()
    assert (given["HF_TOKEN"], given["NCCL_DEBUG"]) == ("hf_a secret", "WARN")
    assert not any("hf_a secret" in " ".join(one.cmdline()) for one in folder.processes())
    assert run.wait(600) == 0
    screen = folder.screen.read_text()
    assert "An all-reduce over 2 ranks ran at" in screen and "of this machine" not in screen
    folder.assert_trained_like(unbroken)
    folder.assert_tidy()


@pytest.mark.full
def test_validate_explains_an_all_reduce_that_hangs(untrained):
    untrained.configure(topology={"nodes": 2, "stall_seconds": 20})
    untrained.env["HANG_AT_RANK"] = "1"
    screen = untrained.run("validate", fails=True)
    assert "A trial all-reduce hung for 20 s" in screen and "NCCL_DEBUG" in screen
    untrained.assert_tidy()


@pytest.mark.full
def test_sigkill_to_everything_in_each_stage(untrained, unbroken):
    folder, kept = untrained, {}
    folder.forget("generate", "capture")
    moments = [
        r"generate-\w+/shard-000001.arrow",
        r"capture-\w+/shard-000001.arrow",
        "logging step 7",
        r"step-0+16.safetensors",
    ]
    for moment in moments:
        folder.kill_at(moment)
        kept = {
            p: p.stat().st_mtime_ns for p in folder.path.glob("results/*/*/shard-*.arrow")
        } | kept
    assert "Resuming after step 12" in folder.run()
    folder.assert_trained_like(unbroken)
    folder.assert_tidy()
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())


@pytest.mark.full
def test_killed_and_stopped_ranks(untrained, unbroken):
    folder = untrained
    folder.configure(topology=STREAMING | {"restarts": 2, "stall_seconds": 8, "spool_gib": 4e-4})
    faults = [
        (6, "target rank 0", signal.SIGKILL),
        (14, "drafter rank 1", signal.SIGKILL),
        (18, "drafter rank 1", signal.SIGSTOP),
    ]
    folder.trap("logging step 6")
    run, expected = folder.start(), []
    for (_, name, number), following in zip(faults, [*faults[1:], None], strict=True):
        folder.wait_for_trap(run)
        rank = folder.rank(name)
        rank.send_signal(number)
        if following:
            folder.trap(f"logging step {following[0]}")
        folder.release()
        expected.append((f"{name} (process {rank.pid} ", "died" if following else "stalled"))
    assert run.wait(60) != 0  # the third fault is one more than the restarts allow
    lines = folder.screen.read_text().splitlines()
    for name, fate in expected:
        assert any(name in line and fate in line for line in lines), "\n".join(lines)
    folder.assert_tidy()
    folder.configure(topology={"mode": "cached", "targets": "auto", "drafters": 1})
    assert "Resuming after step 16" in folder.run("train")
    folder.assert_trained_like(unbroken)
    folder.assert_tidy()


@pytest.mark.full
def test_sigterm_saves_and_a_resume_may_have_more_ranks_than_rows(untrained, unbroken):
    folder = untrained
    folder.trap("logging step 5")
    run = folder.start()
    folder.wait_for_trap(run)
    assert "Another run is alive" in folder.run(fails=True)
    for process in folder.processes():  # as a scheduler does
        process.terminate()
    folder.release()
    wait_until(lambda: not folder.processes(), 60)
    assert run.wait() != 0

    folder.configure(topology={"drafters": 5})
    folder.trap("logging step 9")
    run = folder.start()
    folder.wait_for_trap(run)
    run.terminate()  # Snakemake alone
    wait_until(lambda: any(folder.path.glob("results/cache/ranks/*/stop")), 10)
    folder.release()
    assert run.wait(60) != 0
    assert "Resuming after step 6" in folder.screen.read_text()

    folder.configure(topology={"drafters": 1})
    assert "Resuming after step 10" in folder.run("train")
    folder.assert_trained_like(unbroken)
    folder.assert_tidy()


@pytest.mark.full
def test_ranks_end_with_their_launcher(untrained):
    folder = untrained
    folder.configure(topology=STREAMING | {"drafters": 1})
    folder.trap("logging step 2")
    run = folder.start()
    folder.wait_for_trap(run)
    run.kill()  # as when a connection is lost: the stage lives on, and still guards the folder
    run.wait()
    assert "Another run is alive" in folder.run(fails=True)
    os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: not folder.processes(), 10)
    assert not list(folder.path.glob("tmp/dflash-*"))


@pytest.mark.full
def test_damaged_shards_and_checkpoints_are_replaced(finished, unbroken):
    folder = finished
    truncated, flipped = (folder.cache("capture") / f"shard-00000{n}.arrow" for n in (0, 1))
    os.truncate(truncated, 1000)
    content = bytearray(flipped.read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    flipped.write_bytes(content)
    os.truncate(max(folder.cache("train").glob("step-*")), 1000)
    screen = folder.run("export", "-R", "export")
    assert screen.count("It will be captured again") == 2 and "Resuming after step 20" in screen
    folder.assert_trained_like(unbroken)
    folder.assert_tidy()


@pytest.mark.full
def test_a_checkpoint_without_a_probe_resumes_with_a_warning(finished):
    home = finished.cache("train")
    earlier = checkpoints.load(min(home.glob("step-*")))
    del earlier.weights["probe.weight"], earlier.moments["probe.weight/momentum"]
    checkpoints.save(home, earlier, keep=1)
    for record in ("done.json", "record.json"):
        (home / record).unlink()
    screen = finished.run("train")
    assert "another version of its recipe" in screen and "Resuming after step 20" in screen
    assert "probe.weight" in checkpoints.latest(home).weights


@pytest.mark.full
def test_a_full_disk(untrained, unbroken, tmp_path):
    folder, results = untrained, untrained.path / "results"
    results.rename(tmp_path / "results")
    results.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", results]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("a small disk can be mounted only by root")
    try:
        shutil.copytree(tmp_path / "results", results, symlinks=True, dirs_exist_ok=True)
        folder.trap("logging step 10")
        run = folder.start()
        folder.wait_for_trap(run)
        with pytest.raises(OSError, match="No space"):
            (results / "filler").write_bytes(bytes(2**26))
        folder.release()
        assert run.wait(60) != 0
        assert "The disk is full" in folder.screen.read_text()
        (results / "filler").unlink()
        assert "Resuming after step 8" in folder.run("train")
        folder.assert_trained_like(unbroken)
        folder.assert_tidy()
    finally:
        subprocess.run(["umount", "--lazy", results], check=True)
