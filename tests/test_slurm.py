"""Training under a real Slurm: pre-empted, out of time, and stopped from the login node."""

import signal

import cluster
import pytest
from folders import wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def slurm(tmp_path_factory):
    with cluster.running(tmp_path_factory.mktemp("slurm")) as running:
        yield running


def submit(folder, slurm, partition="requeues", minutes=30):
    """Without retries, so that only a requeue can finish it. It pauses in step 6."""
    folder.env |= slurm.env
    resources = f"slurm_partition={partition}", f"runtime={minutes}", "mem_mb=4000"
    folder.trap("logging step 6")
    return folder.start(
        *["train", "--profile", "workflow/profiles/slurm", "--default-resources", *resources],
        *["--retries", "0", "--latency-wait", "2", "--slurm-status-command", "squeue"],
        *["--slurm-init-seconds-before-status-checks", "2", "--slurm-no-account"],
    )


def release_once_asked_to_stop(folder):
    wait_until(lambda: list(folder.path.glob("results/cache/ranks/*/stop")), 120)
    folder.release()


@pytest.mark.parametrize(
    ("event", "nodes"), [("requeues", 1), ("cancels", 1), ("requeues", 2), ("time limit", 1)]
)
def test_a_job_saves_resumes_and_ends_like_an_unbroken_run(
    event, nodes, slurm, untrained, unbroken
):
    folder = untrained
    folder.configure(topology={"nodes": nodes}, train={"checkpoint_every": 100})
    timed = event == "time limit"
    run = submit(folder, slurm, minutes=2) if timed else submit(folder, slurm, event)
    folder.wait_for_trap(run)
    if not timed:
        slurm.preempt()
    release_once_asked_to_stop(folder)
    assert run.wait(600) == 0, folder.screen.read_text()
    log = (folder.home / "logs/train.log").read_text()
    assert "Resuming after step 7" in log and ("on each of 2 nodes" in log) == (nodes == 2)
    assert "of this machine" not in log
    folder.assert_trained_like(unbroken)


def test_sigterm_on_the_login_node_saves_and_ends_the_job(slurm, untrained):
    run = submit(untrained, slurm)
    untrained.wait_for_trap(run)
    run.send_signal(signal.SIGTERM)
    release_once_asked_to_stop(untrained)
    assert run.wait(60) != 0
    wait_until(lambda: not slurm.jobs(), 60)
    assert (untrained.cache("train") / "step-000000007.safetensors").exists()
