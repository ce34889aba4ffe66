"""Paired comparisons, verdicts against a baseline, and scaling laws."""

import csv
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import read_json, summary
from scipy import stats

from ivme_train.errors import InputError
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row, rank
from ivme_train.sweeps.baseline import compare_with_baseline, parse_baseline
from ivme_train.sweeps.comparison import compare
from ivme_train.sweeps.scaling import scalings

BLOCKS = 50


def run(values, block_scores, status="done", steps=100, params=1000, seconds=1.0):
    """A made-up run, from the bits per byte of its blocks of 100 bytes, or from one score."""
    scores = np.atleast_1d(block_scores)
    facts = {"val_bpb": float(scores.mean()), "steps": steps, "params": params}
    facts["train_seconds"] = seconds
    if len(scores) > 1:
        facts["val_blocks"] = {"nats": scores * 100 * math.log(2), "bytes": [100] * len(scores)}
    model = SimpleNamespace(_target_="mine.Model")  # whose FLOPs are 6 x params x tokens
    return Entry(
        None, values, status, facts, SimpleNamespace(step_tokens=1000, model=model, flat={})
    )


def row(scores, first_seed=0):
    return Row({}, [run({"seed": first_seed + n}, own) for n, own in enumerate(scores)])


def anova_margin(differences):
    """From the mean squares of a two-way analysis of variance of [seeds, blocks]."""
    seeds, blocks = differences.shape
    by_seed, by_block = differences.mean(1), differences.mean(0)
    rest = differences - by_seed[:, None] - by_block + differences.mean()
    error = np.square(rest).sum() / (seeds - 1) / (blocks - 1)
    squares = np.array([blocks * by_seed.var(ddof=1), max(0, seeds * by_block.var(ddof=1) - error)])
    t = squares @ stats.t.ppf(0.975, [seeds - 1, blocks - 1]) / squares.sum()
    return t * math.sqrt(squares.sum() / seeds / blocks)


def test_the_interval_equals_the_textbook_ones():
    rng = np.random.default_rng(0)
    hard_blocks = rng.normal(2, 0.3, BLOCKS)
    ours, theirs = hard_blocks + rng.normal(0, 0.01, (2, 3, BLOCKS))
    ours += rng.normal(0, 0.01, BLOCKS)
    assert compare(row(ours), row(theirs)).margin == pytest.approx(anova_margin(ours - theirs))

    cases = [
        (row(ours[:1]), row(theirs[:1]), stats.ttest_rel(ours[0], theirs[0]), "one seed"),
        (row(ours.mean(1)), row(theirs), stats.ttest_rel(ours.mean(1), theirs.mean(1)), "block"),
        (
            row([2.0, 2.2], 7),
            row([2.1, 2.4, 2.5]),
            stats.ttest_ind([2, 2.2], [2.1, 2.4, 2.5]),
            "block",
        ),
    ]
    for one, other, test, caveat in cases:
        found = compare(one, other)
        assert (found.low, found.high) == pytest.approx(tuple(test.confidence_interval()))
        assert caveat in found.caveat


def test_a_small_gap_on_an_uneven_text_is_no_tie():
    rng = np.random.default_rng(1)
    base = rng.normal(2, 0.3, BLOCKS) + rng.normal(0, 0.02, (3, 1))
    found = compare(row(base + 0.006 + rng.normal(0, 0.002, base.shape)), row(base))
    assert found.verdict == "worse" and found.low < 0.006 < found.high < 0.007 and not found.caveat


@pytest.mark.parametrize(
    ("seeds", "other_seeds", "seed_noise", "text_noise"),
    [
        (3, 0, 0.005, 0),
        (3, 0, 0, 0),
        (2, 0, 0.005, 0),
        (3, 0, 0, 0.02),
        (1, 0, 0, 0.02),
        (3, 9, 0.005, 0),
    ],
)
def test_about_one_verdict_in_twenty_is_false(seeds, other_seeds, seed_noise, text_noise):
    rng = np.random.default_rng(2)

    def setting(hard_blocks):
        luck = rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, text_noise, BLOCKS)
        return hard_blocks + luck + rng.normal(0, 0.01, (seeds, BLOCKS))

    texts = rng.normal(2, 0.3, (1000, BLOCKS))
    verdicts = [compare(row(setting(t)), row(setting(t), other_seeds)).verdict for t in texts]
    assert 0.025 <= 1 - verdicts.count("tie") / len(verdicts) <= 0.07


def grid(score, **axes):
    """Made-up runs for every combination, with three seeds. `score` is None for a diverged one."""
    rng = np.random.default_rng(3)
    runs = []
    for combination in itertools.product(*axes.values(), range(3)):
        values = dict(zip([*axes, "seed"], combination, strict=True))
        loss = score(values)
        steps, width = values.get("steps", 100), values.get("model.width", 32)
        seconds = steps * (1.25 if values.get("idea") else 1)
        blocks = (loss or 9) + rng.normal(0, 0.002, BLOCKS)
        runs.append(run(values, blocks, "done" if loss else "diverged", steps, width**2, seconds))
    return runs


def verdicts(runs, *baseline):
    return [each.to_dict() for each in compare_with_baseline(runs, parse_baseline(baseline))]


def test_each_side_is_taken_at_its_own_best_rate_for_each_size():
    def score(values):
        best_rate = 0.04 if values["idea"] else 0.02
        effect = {32: -0.01, 64: 0.02}[values["model.width"]] * values["idea"]
        return 100 / values["model.width"] + effect + 0.1 * math.log(values["lr"] / best_rate) ** 2

    runs = grid(score, idea=[False, True], lr=[0.01, 0.02, 0.04], **{"model.width": [32, 64]})
    small, large = verdicts(runs, "idea=false")
    assert (small["verdict"], large["verdict"]) == ("better", "worse")
    assert (small["difference"], large["difference"]) == pytest.approx((-0.01, 0.02), abs=1e-3)
    assert small["values"] == {"idea": True, "lr": 0.04, "model.width": 32}
    assert small["baseline"]["lr"] == 0.02 and small["tokens_saved"] is None
    assert small["notes"] == ["Its best lr, 0.04, is at the edge of the range. Add higher values."]

    named_rate = verdicts(runs, "lr=2e-2")
    assert len(named_rate) == 8 and {each["baseline"]["lr"] for each in named_rate} == {0.02}
    assert all(each["values"]["idea"] == each["baseline"]["idea"] for each in named_rate)
    assert {each["verdict"] for each in verdicts(runs, "model.width=32")} == {"better"}


def test_a_gain_is_given_in_tokens_and_time():
    def score(values):  # The idea reaches any loss with 70% of the tokens, in slower steps.
        return 5 - 0.3 * math.log(values["steps"] / (0.7 if values["idea"] else 1))

    found = verdicts(grid(score, idea=[False, True], steps=[100, 200, 400]), "idea=false")
    assert [each["tokens_saved"] for each in found] == pytest.approx([0.3] * 3, abs=0.01)
    assert [each["time_saved"] for each in found] == pytest.approx([0.125] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("swept", "typed"),
    [
        ("{decay:True}", "{decay: true}"),
        (None, "null"),
        ("[0.8,0.9]", "[0.8, 0.9]"),
        (0.001, "1e-3"),
    ],
)
def test_a_baseline_may_be_spelt_as_it_was_typed(swept, typed):
    (found,) = verdicts(grid(lambda values: 2, idea=[swept, "other"]), f"idea={typed}")
    assert found["values"] == {"idea": "other"}


def test_a_setting_that_always_diverges_is_worse():
    (found,) = verdicts(grid(lambda v: None if v["idea"] else 2, idea=[0, 1]), "idea=0")
    assert (found["verdict"], found["difference"]) == ("worse", None)


@pytest.mark.parametrize(
    ("baseline", "says"),
    [
        (["idea"], "KEY=VALUE"),
        (["ideas=a"], "Did you mean idea?"),
        (["idea=c"], "Choose from: a, b"),
        (["idea=a", "idea=b"], "two values"),
        (["seed=0"], "Seeds are averaged"),
        (["lr=0.1"], "No finished run can be compared"),
    ],
)
def test_a_bad_baseline_is_refused(baseline, says):
    with pytest.raises(InputError, match=says):
        verdicts(grid(lambda values: 2, idea=["a", "b"], lr=[0.1]), *baseline)


def law(params, tokens):
    return 1.2 + 9 * params**-0.35 + 30 * tokens**-0.28


def best_rate(params, tokens):
    return 0.02 * (params / 4096) ** -0.2 * (tokens / 4e5) ** 0.05


def scaled(values):
    point = values["model.width"] ** 2, 1000 * values["steps"]
    return law(*point) + 0.002 * math.log(values["lr"] / best_rate(*point)) ** 2


def test_a_scaling_law_finds_the_best_run_for_a_larger_budget():
    sizes = {"model.width": [32, 64, 128, 256]}
    runs = grid(scaled, steps=[100, 400, 1600], lr=[0.005, 0.01, 0.02, 0.04, 0.08], **sizes)
    (found,) = scalings(rank(runs))
    plan = found.plan
    assert plan.flops == 10 * 6 * 256**2 * 1.6e6
    params = np.geomspace(1e3, 1e8, 100_000)
    losses = law(params, plan.flops / 6 / params)
    best = params[losses.argmin()]
    assert plan.params.low < best < plan.params.high < 1.5 * plan.params.low
    assert plan.loss.low < losses.min() < plan.loss.high < plan.loss.low + 0.03
    assert plan.rates["lr"].value == pytest.approx(best_rate(best, plan.flops / 6 / best), rel=0.15)


def test_too_few_points_give_no_fit():
    runs = grid(scaled, steps=[100, 200, 400, 800], lr=[0.02], **{"model.width": [32, 64]})
    (found,) = scalings(rank(runs))
    assert len(found.points) == 8 and found.to_dict()["law"] is None


def test_a_real_sweeps_verdict_is_the_same_everywhere(cli, small):
    axes = ["steps=8", "optim.muon.ns_steps=5,1", "seed=0,1"]
    closing = cli("-m", *small, *axes, "out=sweep").out
    scores = {}
    for job in read_json(Path("sweep/sweep.json"))["jobs"]:
        scores[tuple(job["values"].values())] = summary(Path("sweep", job["dir"]))
    gaps = [scores[1, seed]["val_bpb"] - scores[5, seed]["val_bpb"] for seed in (0, 1)]
    command = ["report", "sweep", "--baseline", "optim.muon.ns_steps=5"]
    data = read_json(cli(*command, "--json").out)
    (found,) = data["comparisons"]
    assert found["values"] == {"optim.muon.ns_steps": 1}
    assert found["difference"] == pytest.approx(np.mean(gaps))
    of_seeds_alone = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert found["high"] - found["low"] == pytest.approx(np.ptp(of_seeds_alone), rel=0.5)

    words = f"{abs(found['difference']):.4f} ± {found['high'] - found['difference']:.4f}"
    assert words in closing and words in Path("sweep/report.html").read_text(encoding="utf-8")
    with open("sweep/leaderboard.csv") as file:
        lines = list(csv.DictReader(file))
    assert [line["rank"] for line in lines] == ["1", "1", "2", "2"]
    assert float(lines[2]["high"]) == pytest.approx(data["ranking"][1]["high"])
    assert lines[0]["dir"] in cli("sample", "sweep", "--length", 1).err
    # Each token costs 6 FLOPs a weight of the matrices, and 12 x width x context a layer to attend.
    weights = 2 * (4 * 32 * 32 + 3 * 32 * 64) + 320 * 32
    assert (lines[0]["params"], lines[0]["tokens"]) == (str(scores[5, 0]["params"]), "1024")
    assert float(lines[0]["flops"]) == 1024 * (6 * weights + 2 * 12 * 32 * 32)
