"""The search for settings, its figures and its verdict, on a server whose speed is a formula."""

import json
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from dflash.config import BenchConfig, EngineConfig
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Program
from dflash.engines.interface import Counters
from dflash.engines.vllm import Vllm
from dflash.engines.vllm_options import serving_options
from dflash.errors import UserError
from dflash.measure import servers as servers_module
from dflash.measure.baselines import choose_baselines
from dflash.measure.contest import contest
from dflash.measure.load import Answered, Measurement, Timed, Timing
from dflash.measure.servers import Servers, Tried
from dflash.measure.speed_model import slot_acceptance
from dflash.measure.tuning import Search
from dflash.measure.workload import CHOOSING, Workload
from dflash.planning.records import Decoded, EvaluateRecord, Probe
from dflash.reporting.decision import decide, disagreement, within_its_training
from dflash.reporting.verdict import Cost

SPEC = tiny.spec(block_size=16, sliding_layers=[0, 1], sliding_window=512)
TARGET = SimpleNamespace(
    hidden_size=0,
    layers=2,
    active_parameters=5 * SPEC.parameters,
    cache_values=10**3,
    is_all_full_attention=True,
)
SCORES = EvaluateRecord.model_construct(
    engine="builtin", lossless=True, acceptance_length=None, slot_acceptance=[], datasets={}
)


@dataclass
class Simulation:
    """A step takes 10 ms until its tokens fill the card, and a drafter's token counts a fifth.

    Steps also read the prompts: 440 tokens for each 101 that they write.
    """

    loads: tuple = (1, 8, 32, 128, 256)
    right: float = 0.75  # the chance of each draft, given those before it
    right_when_long: float = 0.75
    right_by_ngrams: float = 0.1
    temperature: float = 0.0
    sampling_gain: float = 1.0
    lucky: str = ""  # settings that are twice as fast on the requests that choose
    lucky_replies: str = ""  # settings whose replies at one request, in choosing, are easy to draft
    fails: str = "nothing"  # a word of a command
    mtp: bool = False
    surprise: int = 0  # a load at which a schedule's drafts take longer than foreseen
    quick_start: int = 0  # the number of a start during which the machine is half as fast again
    uneven: tuple = ("", 0, 1)  # a method, and a load at which it is so many times as fast

    def drafts(self, d, load):
        tiers = d.tuning.schedule or [(1, load, d.draft_length)]
        return next(drafts for low, high, drafts in tiers if low <= load <= high)

    def slots(self, d, load, is_long=False):
        right = self.right_when_long if is_long else self.right
        right = right if d.baseline is None else self.right_by_ngrams
        right *= self.sampling_gain if d.tuning.sampled_drafts else 1
        return right ** np.arange(1, self.drafts(d, load) + 1)

    def seconds(self, d, load, is_long=False):
        """For each token."""
        drafts = self.drafts(d, load)
        drafting = 0.2 * (d.baseline is None and drafts > 0)
        written = 1 + self.slots(d, load, is_long).sum()
        tokens = load * (drafts + 1 + drafting * (d.draft_length + 1) + written * 440 / 101)
        slowed = 1.25 if d.tuning.schedule and drafting and load == self.surprise else 1
        return 0.01 * slowed * max(1 + drafting, tokens / 250) / written

    def measure_server(self, engine, program, d, workload, log_file, halves, scored):
        self.started.append(d)
        if self.fails in " ".join([*engine.command(program, d), log_file.stem]):
            raise UserError("It died.")

        def timing(half, load, sessions):
            luck = 2 if half == CHOOSING and self.lucky and self.lucky in d.name else 1
            luck *= 1.5 if len(self.started) == self.quick_start else 1
            luck *= self.uneven[2] if (d.method, load) == self.uneven[:2] else 1
            luck *= 0.9 if d.method == self.uneven[0] and load != self.uneven[1] else 1
            each = [self.seconds(d, load, one.dataset == "long") / luck for one in sessions]
            slots, steps = self.slots(d, load), 100 * load * bool(self.drafts(d, load))
            if (half, load, d.name) == (CHOOSING, 1, self.lucky_replies):
                each, slots = (
                    np.multiply(each, (1 + slots.sum()) / (1 + (slots**0.5).sum())),
                    slots**0.5,
                )
            return Timing(
                sessions=[[Timed(101, 101 * one, one)] for one in each],
                weights=[one.weight for one in sessions],
                counters=Counters(steps, steps * len(slots), steps * slots.sum()),
                accepted_by_slot=[*steps * slots, *[0] * (d.draft_length - len(slots))],
            )

        timings = {
            h: {n: timing(h, n, own) for n, own in workload.timed(h).items()} for h in halves
        }
        answered = {
            name: Answered(replies=[[7] * 8] * len(own), counters=(2 * len(own), 0, 6 * len(own)))
            for name, own in workload.datasets.items()
        }
        return Measurement(timings=timings, datasets=answered if scored else {}, command=d.name)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run(version="0.36.0", settings=None, args=(), **changes):
        run.simulation = simulation = Simulation(**changes)
        simulation.started = []
        monkeypatch.setattr(servers_module, "measure_server", simulation.measure_server)
        stated = {"temperature": simulation.temperature}
        datasets = {
            name: [Decoded([n + length] * length, [7] * 8, 101, stated) for n in range(count)]
            for name, length, count in [("short", 50, 32), ("long", 2000, 8)]
        }
        workload = Workload(datasets, frozenset(), list(simulation.loads), 4)
        engine = Vllm("vllm", EngineConfig(args=list(args)), 1, tmp_path)
        servers = Servers(engine, Program(["vllm"], version, {}), workload, tmp_path, reuses=False)
        (tmp_path / "config.json").write_text(
            json.dumps({"text_config": {"mtp_num_hidden_layers": simulation.mtp}, "block_size": 8})
        )
        ours = Deployment(
            "t", None, False, Path(), Path(), 15, None, simulation.loads[-1], "dflash"
        )
        settings = BenchConfig(**settings or {})
        baselines = choose_baselines(settings, ours, servers.abilities, tmp_path)
        return contest(Search(servers, SPEC, TARGET, settings), ours, baselines, "a card")

    return run


def decided(served, **options):
    return decide(SCORES, served, SPEC, 2**20, **options)


@pytest.mark.parametrize("right", [0.5, 0.75, 0.9])
@pytest.mark.parametrize("mtp", [False, True])
def test_eight_starts_come_near_the_best_that_any_settings_give(bench, right, mtp):
    served = bench(right=right, right_when_long=right, mtp=mtp)
    simulation = bench.simulation
    assert len(simulation.started) <= 8
    assert {one.method for one in served.baselines} == {"plain", "ngram", "suffix", *["mtp"] * mtp}
    assert all(run.speedup >= 0.98 for run in served.chosen.runs)

    def best_with(block, load):
        own = replace(simulation.started[0], draft_length=block)
        scheduled = (own.tuned(schedule=[(1, load, drafts)]) for drafts in range(block + 1))
        return load / min(simulation.seconds(one, load) for one in scheduled)

    for run in served.chosen.runs:
        assert run.tokens_per_s > 0.98 * best_with(served.chosen.draft_length, run.concurrency)
    best = max(np.prod([best_with(n, load) for load in simulation.loads]) for n in range(1, 16))
    assert (np.prod([run.tokens_per_s for run in served.chosen.runs]) / best) ** (1 / 5) > 0.97


@pytest.mark.parametrize(("gain", "is_kept"), [(1.1, True), (0.9, False)])
def test_sampled_drafts_are_kept_only_if_they_pay(bench, gain, is_kept):
    assert bench(temperature=0.7, sampling_gain=gain).chosen.tuning.sampled_drafts == is_kept
    bench(sampling_gain=gain)
    assert not any(one.tuning.sampled_drafts for one in bench.simulation.started)


@pytest.mark.parametrize("version", ["0.26.0", "0.36.0"])
def test_a_plan_that_turns_out_to_slow_a_load_stops_drafting_there(bench, version):
    served = bench(version, loads=(1, 8, 32, 128), surprise=32)
    assert min(run.speedup for run in served.runs if "load" in run.settings) < 0.95
    assert len(bench.simulation.started) <= 8
    assert all(run.speedup >= 0.98 for run in served.chosen.runs)
    assert served.chosen.runs[0].speedup > 2


def test_luck_in_choosing_does_not_reach_the_report(bench, monkeypatch):
    monkeypatch.setattr(TARGET, "layers", 0)  # so that no step waits for the host
    fair, lucky = bench().chosen, bench(lucky="FP8").chosen
    assert lucky.tuning.fp8 and not fair.tuning.fp8
    assert [run.speedup for run in lucky.runs] == pytest.approx([run.speedup for run in fair.runs])


def test_a_few_replies_that_are_easy_to_draft_do_not_make_a_winner(bench):
    options = {"loads": (1, 32), "settings": {"draft_lengths": [7, 5]}, "version": "0.26.0"}
    fair = bench(**options)
    for other in {run.settings for run in fair.runs} - {fair.chosen.name}:
        assert bench(lucky_replies=other, **options).chosen.name == fair.chosen.name
    assert len(fair.runs) > 2


def test_a_slot_is_counted_only_at_the_loads_that_verify_it():
    def timing(steps, slots):
        return Timing(sessions=[], weights=[], counters=(steps, 0, 0), accepted_by_slot=slots)

    timings = {1: timing(100, [80, 40]), 64: timing(900, [420, 7])}  # 7 while its load rose
    planned = Deployment("t", None, False, Path(), Path(), 2).tuned(
        schedule=[(1, 8, 2), (9, 64, 1)]
    )
    tried = Tried(planned, Measurement(timings={CHOOSING: timings}))
    assert slot_acceptance(tried) == pytest.approx([0.5, 0.4])


@pytest.mark.parametrize("quick_start", [1, 8])
def test_a_machine_that_is_quicker_for_one_start_does_not_make_a_winner(bench, quick_start):
    rates = {"right": 0.7, "right_when_long": 0.7, "right_by_ngrams": 0.65}
    options = {"loads": (1, 2), "settings": {"draft_lengths": [15, 13, 11]}, **rates}
    steady, served = bench(**options), bench(quick_start=quick_start, **options)
    assert len(bench.simulation.started) == 8
    assert (steady.drift, served.drift) == pytest.approx((0, 0.5))
    true, found = (one.against(one.baselines[0].name)[0] for one in (steady, served))
    assert found.interval == pytest.approx([true.speedup, 1.5 * true.speedup])
    assert found.speedup == pytest.approx(true.speedup * (1.5 if quick_start == 8 else 1))
    assert not decided(steady).deploy and not decided(served).deploy
    assert "differed by 50%" in decided(served).reasons[1]
    assert "differed" not in " ".join(decided(steady).reasons)


def test_a_winner_that_fails_its_second_start_keeps_the_figures_of_its_first(bench):
    whole, served = bench(), bench(fails="a-second-time")
    assert served.failures == [f"{whole.chosen.name}, a second time"]
    assert served.chosen == whole.chosen and served.drift is None


def test_a_gain_at_low_loads_alone_is_said_to_be_so(bench):
    headline = decided(bench(loads=(1, 8, 256))).headline
    assert headline.endswith("at up to 8 requests in flight, and slows no other load")


def test_an_older_or_eager_vllm_gets_the_settings_that_it_has(bench):
    def used(**options):
        bench(temperature=0.7, **options)
        started = bench.simulation.started
        return {key for d in started for key, on in d.tuning if on} | {d.method for d in started}

    assert used(version="0.26.0") == {"schedule", "sampled_drafts", "dflash", "plain", "ngram"}
    assert used() - used(args=["--enforce_eager"]) == {"adaptive", "all_graphs", "prefill_graphs"}
    with pytest.raises(UserError, match="no method suffix"):
        bench("0.26.0", {"baselines": "suffix"})


@pytest.mark.parametrize(
    ("layers", "active", "tokens"),
    [(30, 135e6, 8192), (24, 1.7e9, 2048), (48, 3.3e9, 2048), (36, 8.2e9, 1024), (64, 27e9, 0)],
)
def test_all_servers_of_a_launch_bound_target_get_graphs_for_prompts(
    bench, monkeypatch, layers, active, tokens
):
    monkeypatch.setattr(TARGET, "layers", layers)
    monkeypatch.setattr(TARGET, "active_parameters", active)
    bench(loads=(1, 32))
    graphs = [serving_options(one)["compilation-config"] for one in bench.simulation.started]
    assert len(graphs) > 5
    for one in graphs:
        sizes = one.get("prefill_cudagraph_capture_token_sizes", [])
        assert max([*sizes, one.get("max_prefill_cudagraph_capture_tokens", 0)]) == tokens
        assert all(more - less <= max(8, less / 16) for less, more in pairwise(sizes))


@pytest.mark.parametrize(
    ("word", "failures"),
    [("adaptive", 1), ("hybrid-kv", 0), ("ngram", 1), ('"num_speculative_tokens": 15', 1)],
)
def test_a_failed_server_costs_only_itself(bench, word, failures):
    served = bench(fails=word)
    assert len(served.failures) == failures and len(bench.simulation.started) <= 8
    assert served.chosen.runs[0].speedup > 2 and served.acceptance_length == 4


def test_given_lengths_and_named_baselines(bench, tmp_path):
    others = [str(tmp_path), {"method": "eagle3", "model": str(tmp_path), "revision": "x"}]
    served = bench(settings={"draft_lengths": [3, 5], "baselines": others})
    assert {run.draft_length for run in served.runs} == {3, 5} and served.draft_length == 15
    drafts = {one.name: one.draft_length for one in served.baselines}
    assert drafts == {"plain": 0, tmp_path.name: 7, f"eagle3 {tmp_path.name}": 7}
    assert bench.simulation.started[-1].baseline == {"model": str(tmp_path), "revision": "x"}


def test_the_figures_and_the_payback_of_known_timings(bench):
    served = bench(settings={"draft_lengths": [1]}, loads=(1, 8), right=0.8, right_when_long=0.8)
    run = served.chosen.runs[1]  # 12 ms for 1.8 tokens, and n-grams 10 ms for 1.11
    assert (run.tokens_per_s, run.plain_tokens_per_s, run.speedup) == pytest.approx(
        (1200, 800, 1.5)
    )
    assert (run.first_token_ms.p95, run.later_token_ms.median) == pytest.approx((20 / 3, 20 / 3))
    decision = decided(served, cost=Cost(gpu_hours=1, gpus=2))
    assert decision.deploy and decision.baseline in ("ngram", "suffix") and not decision.slower_on
    assert "1.35 at 1, 1.35 at 8" in decision.reasons[0]
    assert decision.payback.requests == round(3600 / (2 * 101 * (0.009 / 8 - 1 / 1200)), -3)


def test_a_drafter_that_slows_long_prompts_is_not_to_be_deployed(bench):
    served = bench(loads=(1, 8), right_when_long=0.1)
    decision, public = decided(served), decided(served, files={"long": "own set 1"})
    assert decision.deploy is False and "eploy" not in decision.headline
    assert set(decision.slower_on) == {"the file long", "prompts of 1,024 to 4,095 tokens"}
    assert "only for prompts of 0 to 255 tokens, and not for prompts of 1,024" in decision.headline
    assert "long" not in " ".join([public.headline, *public.reasons])


def test_files_count_by_their_size_at_every_load(bench):
    one, eight = bench(loads=(1, 8), right_when_long=0.1).chosen.runs
    assert one.requests < eight.requests and one.speedup == pytest.approx(eight.speedup)


def test_a_baseline_drafts_less_under_load_as_ours_does(bench):
    best = bench(right_by_ngrams=0.25).baselines[0]
    assert best.method != "plain" and all(run.speedup > 0.9 for run in best.runs[::4])


def test_a_baseline_gets_no_schedule_that_leaves_its_drafts_as_they_are(bench):
    served = bench(loads=(1, 8), right=0.9, right_when_long=0.9, lucky="by load")
    assert min(drafts for *_, drafts in served.chosen.tuning.schedule) >= 8
    assert not any(one.tuning.schedule for one in served.baselines)


@pytest.mark.parametrize("lucky", ["", "adaptive"])
def test_suffix_drafting_verifies_adaptively_only_if_that_paid_for_ours(bench, lucky):
    served = bench(loads=(1, 8), lucky=lucky)
    assert any(one.tuning.adaptive for one in bench.simulation.started)
    adaptive = {one.method for one in [served.chosen, *served.baselines] if one.tuning.adaptive}
    assert adaptive == ({"dflash", "suffix"} if lucky else set())


@pytest.mark.parametrize(("times", "deploy"), [(1.1, True), (1.3, False)])
def test_a_baseline_that_leads_at_one_load_alone_is_compared_there(bench, times, deploy):
    rates = {"right": 0.5, "right_when_long": 0.5, "right_by_ngrams": 0.25}
    options = {"loads": (1, 2, 3, 4, 8), "settings": {"draft_lengths": [3]}, **rates}
    decision = decided(served := bench(uneven=("suffix", 8, times), **options))
    even = served.against("ngram")[-1].speedup
    assert (decision.baseline, decision.deploy) == ("ngram", deploy)
    assert decision.slower_on == ["8 requests in flight"] * (not deploy)
    assert (
        f"is suffix drafting, and its speed over that is {even / times:.2f}." in decision.reasons[1]
    )


def test_a_load_that_loses_is_named_and_its_slices_are_not(bench):
    decision = decided(bench(settings={"draft_lengths": [15], "max_servers": 1}))
    assert decision.deploy is False and "128 requests in flight" in decision.slower_on
    assert all(name.endswith("in flight") for name in decision.slower_on)
    assert decision.headline.startswith("Use it only for 1 request in flight or 8")


def test_a_drafter_that_beats_only_plain_decoding_is_not_to_be_deployed(bench):
    served = bench(loads=(1, 8), right_by_ngrams=0.8)
    assert served.chosen.runs[0].speedup > 2
    assert decided(served).headline.startswith("Do not deploy it: it does not beat")


def test_drafts_accepted_past_a_replys_end_are_left_out_of_the_comparison(bench):
    served = bench()  # each reply's two steps count 8 tokens, and it has 7 after its first
    assert (served.acceptance_length, served.delivered_length) == (4, 3.5)
    ours = SCORES.model_copy(update={"acceptance_length": 3.5, "slot_acceptance": [0.0] * 15})
    assert disagreement(ours, served) is None
    ours.acceptance_length, ours.acceptance_interval = 3.7, [3.5, 3.9]
    assert disagreement(ours, served) == pytest.approx(3.5 / 3.7 - 1)
    assert "accepts less" in decide(ours, served, SPEC, 1).headline
    ours.sampled = 1  # then so much is chance
    assert disagreement(ours, served) is None


@pytest.mark.parametrize(
    ("interval", "ngram", "said"),
    [
        ([1.1, 1.5], 1.2, "It gains"),
        ([0.9, 1.8], 1.2, "It seems"),
        (None, 1.2, "It seems"),
        ([1.1, 1.5], 1.7, "n-gram drafting accepts as much"),
    ],
)
def test_without_a_server_a_gain_is_stated_only_if_it_is_clear(interval, ngram, said):
    speeds = {"best_speedup": 1.3, "best_speedup_interval": interval, "device": "d"}
    lengths = {"acceptance_length": 1.5, "ngram_acceptance_length": ngram}
    decision = decide(SCORES.model_copy(update=speeds | lengths), None, SPEC, 2**20)
    assert said in decision.headline and decision.deploy == (ngram < 1.5)
    assert ("evaluate.timed_prompts" in decision.reasons[0]) == (said == "It seems")


@pytest.mark.parametrize(
    ("shape", "limited"),
    [
        ({}, True),
        ({"sliding_layers": [0], "sliding_window": 64}, True),
        ({"sliding_layers": [0, 1], "sliding_window": 256}, True),
        ({"sliding_layers": [0, 1], "sliding_window": 64}, False),
    ],
)
def test_a_drafter_that_attends_further_than_it_was_trained_gets_a_limit(bench, shape, limited):
    decision = decided(bench())

    def headline(after):
        probe = Probe(setting=2048, prompts=9, acceptance_length=after, without=3)
        scores = SimpleNamespace(probes={"context": probe})
        return within_its_training(decision, tiny.spec(**shape), 200, scores).headline

    assert ("Deploy it, only for contexts within 200 tokens:" in headline(2.7)) == limited
    assert "only for contexts" in headline(1.5)
