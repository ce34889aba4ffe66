"""What the leaderboard says about a sweep."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import records, summary, written
from rich.console import Console

from ivme_train.reporting.closing import show_closing
from ivme_train.reporting.display import Display
from ivme_train.reporting.findings import findings
from ivme_train.reporting.group_stats import group_table, unhealthy
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import rank
from ivme_train.runs.sweep_index import SavedJob


def said(scores, keys=("lr",), **more):
    entries = [
        Entry(
            None,
            dict(zip((*keys, "seed"), (*values, seed), strict=True)),
            score if isinstance(score, str) else "done",
            {"val_bpb": score, **more},
        )
        for values, seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]
    return " ".join(findings(rank(entries)))


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        ([1.501], [1.5], "ties with 2: the 95% interval"),
        ([1.52], [1.5], "Add higher"),
        ([1.5], ["diverged"], "Add lower"),
        ([1.5], ["pending"], ""),
        ([1.5, 1.56], [1.49, 1.53], "ties with 2"),
        ([1.503, 1.603], [1.5, 1.6001], "Add higher"),
    ],
)
def test_an_edge_must_beat_the_noise(low, high, verdict):
    text = said({(0.01,): low, (0.02,): high})
    assert verdict in text and ("edge" in text) == ("Add" in verdict)


def test_ranks_that_are_worse_than_bigram_counts_are_named():
    scores = {(1,): [2.5], (2,): [2.9], (3,): [3.1]}
    assert "scores 3.0000 on this text. It beats rank 3." in said(scores, bigram_val_bpb=3.0)
    assert "Even rank 1 is worse than counting bigrams" in said(scores, bigram_val_bpb=2.0)


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (2.1, "No trial of the same length beat the starting settings."),
        (1.998, "gained 0.0020 ± 0.0050 bits per byte, which is a tie"),
        (1.9, "gained 0.1000 ± 0.0050 bits per byte, which is better"),
    ],
)
def test_a_search_says_when_it_gained_less_than_the_noise(second, verdict):
    Path("search.json").write_text('{"over": []}')
    jobs = {"trial_01-": (10, 2.0), "trial_02-": (10, second), "trial_03-": (20, 1.5)}
    entries = [
        Entry(
            None,
            {"name": name},
            "done",
            {"val_bpb": score, "steps": steps},
            SimpleNamespace(step_tokens=8),
            sweep=Path(),
            job=SavedJob(None, name),
        )
        for name, (steps, score) in (jobs | {"winner-": (40, 1.7)}).items()
    ]
    text = " ".join(findings(rank(entries)))
    assert verdict in text and rank(entries)[0].values == {"name": "winner-"}


def test_each_optimizer_has_its_own_best_and_edges():
    scores = {"adamw": [1.9, 1.8, 1.7], "muon": [1.6, 1.5, 1.6]}
    grid = {(name, 2**i): [s] for name, row in scores.items() for i, s in enumerate(row)}
    text = said(grid, ("optim", "lr_scale"))
    assert "optim=muon: 1.5000 at lr_scale=2" in text and "optim=adamw: 1.7000" in text
    assert text.count("edge") == 1 and "lr_scale with optim=adamw, 4, is at the edge" in text


def test_lr_scale_multiplies_every_rate(cli, small):
    cli(*small, "lr_scale=0.5", "steps=6", "out=run")
    rates = {name: group["lr"] for name, group in records("run")[4]["groups"].items()}
    assert rates == {"embedding": 1.5e-4, "attention": 0.01, "mlp": 0.01, "norms": 1.5e-4}


def test_scores_on_different_texts_are_never_ranked_together(cli, small):
    for name, text in {"a.txt": "the cat sat " * 9, "b.txt": "the dog ran " * 9}.items():
        Path(name).write_text(text)  # of equal size
    shown = cli("-m", *small, "steps=4", "data.val_path=a.txt,b.txt", "out=sweep").out
    assert len(re.findall(r"^1 ", shown.partition("Validation text 1")[2], re.M)) == 2
    refusal = cli("export", "sweep", "--format", "hf", "--out", "hf", code=2).err
    assert "different validation texts" in refusal and "val_path_b.txt" in refusal


def test_unequal_tokens_are_shown_and_give_no_advice_to_go_higher(cli, small):
    shown = cli("-m", *small, "batch_size=2,8", "out=steps").out
    assert re.search(r"8 +done +5,120 ", shown) and "tokens=" in shown and "edge" not in shown


def test_a_report_on_two_sweeps_keeps_their_names_and_seeds(cli, small):
    for name, optim in {"one": "adamw", "two": "muon_tuned"}.items():
        cli("-m", *small, "steps=4", f"optim={optim}", "seed=0,1", f"out={name}")
    shown = cli("report", "one", "two").out
    assert shown.count("2 done") == 2 and re.search(r"^\d +two ", shown, re.M)


def test_the_starved_embedding_hint_comes_before_a_sweep(cli, small):
    assert "adamw_lr=3e-3" in cli("-m", *small, "lr=0.01,0.02", "dry_run=true").err


@pytest.mark.parametrize("choice", ["optim=muon_tuned", "optim=muon_hybrid", "optim=adamw"])
def test_the_presets_stay_in_the_healthy_ranges(cli, small, choice):
    cli(*small, choice, "steps=30", "decay_frac=0.1", "out=run")
    assert not any(map(unhealthy, records("run")))


def test_a_statistic_out_of_its_healthy_range_is_marked(cli, small):
    scales = ["optim.groups.mlp.lr_scale=1e-6", "optim.groups.norms.optimizer=frozen"]
    cli(*small, *scales, "steps=30", "out=run")
    stable, decaying = records("run")[21], records("run")[-1]
    assert unhealthy(stable) == {("mlp", "update_ratio"): "low"} and not unhealthy(decaying)
    console = Console(width=80, record=True)
    console.print(group_table(stable["groups"], unhealthy(stable)))
    shown = console.export_text()
    assert shown.count("!") == 2 and "mlp update_ratio is low" in shown


@pytest.mark.parametrize(("best", "is_named"), [(1.7, True), (2.0, False)])
def test_an_overfitted_run_whose_best_weights_beat_the_winner_is_named(best, is_named):
    entries = [
        Entry(None, {"k": name}, "done", {"val_bpb": last, "best_val_bpb": low}, label=name)
        for name, last, low in [("steady", 1.9, 1.9), ("overfitted", 2.1, best)]
    ]
    assert ("overfitted scored 1.7000" in " ".join(findings(rank(entries)))) == is_named


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ({"bigram_val_bpb": 0.5}, "worse than counting bigrams, which scores 0.5000"),
        ({"bigram_val_bpb": 9.0}, "\nCounting bigrams scores 9.0000"),
        (
            {"data": {"overlap_bytes": 1200}},
            "1,200 bytes that are also in the training text are left",
        ),
        ({"data": {"overlap_bytes": 9}, "clean_val_bpb": 3.5}, "The clean score is 3.5000"),
        (
            {"parent_text": {"val_bpb": 2.0, "parent_val_bpb": 1.8}},
            "2.0000, where the parent scored 1.8",
        ),
        ({"val_bpb": None}, "No validation score"),
    ],
)
def test_the_closing_lines_say_what_a_score_means(trained, capsys, more, says):
    capsys.readouterr()
    show_closing(Display(), summary(trained) | more, None)
    assert says in capsys.readouterr().out


def test_a_sweep_with_nothing_to_score_is_refused(cli, small):
    same = written("same.jsonl", '{"text": "the cat sat on the mat and the dog ran"}\n' * 99)
    assert "data.val_path" in cli("-m", *small, f"data.path={same}", "lr=0.1,0.2", code=2).err
