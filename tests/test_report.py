import csv
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from helpers import exit_code, prose, records, spawn, summary, written
from matplotlib.colors import to_hex

from ivme_train.reporting import figures
from ivme_train.reporting.curves import loss_figure, read_curves
from ivme_train.runs.entries import read_entries, short_paths
from ivme_train.runs.folder import RunFolder

HOSTILE = ["=SUM(A1) $x$ [red]", "<img src=x onerror=document.title='run'>\x1b[2J"]


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(figures, "figures", lambda entries: [])


def page(path="report.html"):
    return Path(path).read_text(encoding="utf-8")


def append(run, *lines):
    with open(Path(run, "metrics.jsonl"), "a", encoding="utf-8") as log:
        log.writelines(f"{json.dumps(line)}\n" for line in lines)


def watched(step, text="", **tasks):
    return {"step": step, "samples": [{"prompt": "Once", "text": text}], "tasks": tasks}


def variant(trained, name, shift=0.0, status="done", **settings):
    """A copy of a finished run, with other settings and with every loss shifted."""
    folder = RunFolder(Path(shutil.copytree(trained, name)))
    spec = folder.spec()
    folder.write_spec(type(spec).of(spec.changed(settings)))
    shifted = ("loss", "val_loss")
    folder.log.replace([r | {k: r[k] + shift for k in shifted if k in r} for r in folder.log])
    score = summary(trained)["val_bpb"] + shift
    folder.write_summary(
        summary(trained) | {"status": status, "val_bpb": score, "val_blocks": None}
    )
    return folder.path


def browsed(path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--user-data-dir=profile"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, "--dump-dom", Path(path).resolve().as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.parametrize("in_a_browser", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_names_and_samples_stay_text(cli, small, monkeypatch, in_a_browser):
    for seed, name in enumerate(HOSTILE):
        Path(name).write_text(prose(300, seed), encoding="utf-8")
    paths = ",".join(f'"{name}"' for name in HOSTILE)
    with monkeypatch.context() as patch:
        patch.setattr(figures, "figures", lambda entries: [])
        shown = cli("-m", *small, f"data.path={paths}", "decay_frac=0.2,0.5", "out=sweep")
    sample = {"prompt": HOSTILE[1], "text": "</p><script>document.title='run'</script>"}
    scores = {HOSTILE[1]: {HOSTILE[0]: 0.5}}
    append(min(Path("sweep").glob("path*")), {"step": 20, "samples": [sample], "tasks": scores})
    text = shown.text + cli("report", "sweep").text
    assert "[red]" in text and "\x1b" not in text
    with open("sweep/leaderboard.csv") as file:
        assert f"'{HOSTILE[0]}" in {row["data.path"] for row in csv.DictReader(file)}
    html = page("sweep/report.html")
    assert "<img" not in html and "<script" not in html and "$x$" in html
    assert not re.search(r"""(src|href)=["']?(http|//)""", html)

    if not in_a_browser:
        return
    if not shutil.which("chromium"):
        pytest.skip("the rest needs Chromium")
    dom = browsed("sweep/report.html")
    assert "<title>sweep</title>" in dom and dom.count("<svg") == 5 and dom.count("<tr") == 6
    assert all(f">{text}</text>" in dom for text in ("gradient norm", "embedding", "decay_frac"))
    assert "&lt;/p&gt;&lt;script&gt;" in dom


def test_the_report_names_the_data_the_optimizer_and_the_validation_size(
    cli, small, trained, without_figures
):
    size = f"{summary(trained)['data']['val_bytes']:,} bytes, held out"
    muon = "AdamW for embedding, norms; Muon for attention, mlp"
    shown = cli("report", trained, "--out", "report.html").out
    for name, value in {"Data": "prose.txt", "Validation text": size, "Optimizer": muon}.items():
        assert f"<dt>{name}</dt><dd>{value}</dd>" in page() and f"{name}: {value}" in shown
    cli(*small, "optim=adamw", "steps=4", "out=adamw")
    cli("report", trained, "adamw")
    assert "<dt>Data" in page() and "<dt>Optimizer" not in page()
    assert "<td>AdamW</td>" in page() and f"<td>{muon}</td>" in page()


def test_a_mixture_is_named_with_its_weights(cli, small, without_figures):
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path(name).write_text(prose(300, seed), encoding="utf-8")
    mixture = "data.sources={one:{path:a.txt,weight:3},two:{path:b.txt,weight:1,decay_weight:5}}"
    cli(*small[:-1], mixture, "steps=4", "out=run")
    assert (
        "one (a.txt, weight 3); two (b.txt, weight 1, 5 in the decay)" in cli("report", "run").out
    )


def test_seeds_share_a_colour_and_a_band(trained):
    runs = [variant(trained, f"seed{n}", shift, seed=n) for n, shift in enumerate([0, 0.1, 0.5])]
    runs += [variant(trained, "dead", 50, "diverged", seed=3), variant(trained, "other", lr=0.5)]
    figure = loss_figure(read_curves(read_entries(runs)))
    legend = dict(zip(figure.legends[0].texts, figure.legends[0].legend_handles, strict=True))
    colours = {text.get_text(): line.get_color() for text, line in legend.items()}
    assert list(colours) == ["other", "seed0, seed1, seed2, dead (4 seeds)"]
    training, last = figure.axes[0], records(trained)[-1]["loss"]
    bits = summary(trained)["val_bpb"] / summary(trained)["val_loss"]
    (band,) = training.collections
    colour = to_hex(band.get_facecolor()[0])
    ends = {y for x, y in band.get_paths()[0].vertices if x == 20}
    assert sorted(ends) == pytest.approx([bits * last, bits * (last + 0.5)])
    means = [line.get_ydata()[-1] for line in training.lines if line.get_color() == colour]
    assert colour == list(colours.values())[1] and pytest.approx(bits * (last + 0.2)) in means


def test_separate_runs_of_one_setting_are_averaged_unless_they_repeat_a_seed(
    cli, trained, without_figures
):
    runs = [variant(trained, name, n / 10, seed=n % 2) for n, name in enumerate("abc")]
    shown, score = cli("report", *runs).out, summary(trained)["val_bpb"]
    assert re.search(rf"^1 +a, b +2 done +{score + 0.05:.4f} ± 0.0707", shown, re.MULTILINE)
    assert re.search(r"^2 +c +done", shown, re.MULTILINE)


def test_the_best_rate_is_shown_for_each_width(cli, trained, without_figures):
    shifts = {16: [0.5, 0.4, 0.3], 32: [0.2, 0.1, None], 64: [0.0, 0.002, 0.3]}
    for width, row in shifts.items():
        for lr, shift in zip([0.01, 0.02, 0.04], row, strict=True):
            ending = (0, "diverged") if shift is None else (shift, "done")
            variant(trained, f"runs/{width}-{lr}", *ending, **{"lr": lr, "model.width": width})
    shown = cli("report", "runs").out
    found = re.findall(r"^(\d+) +lr=(\S+) +[\d.]+ *(.*?) *$", shown, re.MULTILINE)
    assert found == [
        ("16", "0.04", "at the edge: add higher values"),
        ("32", "0.02", ""),
        ("64", "0.01", "ties with 0.02"),
    ]
    assert "<td>32</td><td>lr=0.02</td>" in page("runs/report.html")
    drawn = figures._figures(read_entries([Path("runs")]))
    figure = next(figure for title, _, figure in drawn if "width" in title)
    stars = [line.get_xdata()[0] for line in figure.axes[0].lines if line.get_marker() == "*"]
    assert stars == [0.04, 0.02, 0.01]
    assert "best rate" not in cli("report", *Path("runs").glob("16-*")).out


def test_the_score_comes_before_most_of_many_settings(cli, trained, without_figures):
    settings = {"lr": 0.1, "adamw_lr": 0.1, "warmup": 1, "decay_frac": 0.5, "grad_clip": 7.0}
    cli("report", trained, variant(trained, "other", 0.5, **settings))
    headings = re.findall("<th>(.*?)</th>", page())
    assert headings.index("bits per byte") == 6 and set(settings) < set(headings)
    assert (
        re.findall("<td>(.*?)</td>", page())[len(headings) + headings.index("grad_clip")] == "7.0"
    )


def test_samples_stand_side_by_side(cli, trained, without_figures):
    for name, shift in {"worse": 0.5, "better": 0.0}.items():
        variant(trained, name, shift, lr=0.01 + shift)
        append(name, *(watched(step, f"{name} at {step}.") for step in range(1, 21)))
        append(name, {"step": 21, "samples": "damaged", "tasks": {}})
    cli("report", "worse", "better", variant(trained, "silent"))
    (cards,) = re.findall(r'Once</h3><div class="cards">(.*)', page())
    latest = re.findall(r"\w+ at \d+", re.sub("<details>.*?</details>", "", cards))
    assert latest == ["better at 20", "worse at 20"] and "worse at 1." in cards
    cli("report", "better")
    alone = re.findall(r"better at (\d+)", page("better/report.html"))
    assert alone == ["1", "4", "8", "12", "16", "20"]


def test_benchmarks_are_drawn_with_a_groups_score_before_its_parts(trained):
    for seed in range(2):
        variant(trained, f"runs/{seed}", seed=seed)
        for step in (10, 20):
            parts = {f"blimp_{n}": {"acc": 0.1} for n in range(20)}
            append(f"runs/{seed}", watched(step, **parts, blimp={"acc": step / 40 + seed / 10}))
    append("runs/0", {"step": 21, "samples": [], "tasks": {"blimp": {"acc": "high"}}})
    drawn = figures._figures(read_entries([Path("runs")]))
    _, caption, figure = next(titled for titled in drawn if titled[0] == "Benchmarks")
    assert len(figure.axes) == 12 and "9 more scores" in caption
    assert figure.axes[0].get_title() == "blimp"
    assert figure.axes[0].lines[0].get_xydata().ravel() == pytest.approx([10, 0.3, 20, 0.55])


def test_comparing_a_done_run_with_a_killed_one(cli, trained):
    variant(trained, "killed", lr=0.01)
    Path("killed/summary.json").unlink()
    with open("killed/metrics.jsonl", "a") as log:
        log.write('{"step": 21, "lo')
    shown = cli("report", trained, "killed").out
    assert re.search(r"1 +run +0.02 +done", shown) and re.search(r"killed +0.01 +stopped", shown)
    assert page().count("<svg") >= 2
    assert "no run or sweep" in cli("report", "nowhere", code=2).err


def test_tensorboard_gets_the_whole_log_after_an_extension(cli, small):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(*small, "trackers=tensorboard", "out=run")
    cli("resume", "run", "steps=30")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx(
        [r["loss"] for r in records("run")]
    )
    assert [e.step for e in events.Scalars("update_ratio/mlp")] == list(range(1, 31))


def test_wandb_offline(cli, small, monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert exit_code(spawn([*small, "trackers=wandb", "out=run"], "log")) == 0
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    content = stored.read_bytes()
    assert (
        b"update_ratio/mlp" in content
        and repr(records("run", "val_bpb")[-1]["val_bpb"]).encode() in content
    )


def test_a_missing_extra_prints_the_install_command(cli, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install "wandb' in cli(*small, "trackers=wandb", code=2).err


def test_curves_end_and_branch_where_the_runs_do_in_one_unit(cli, small, recwarn, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(figures, "figures", lambda entries: [])
        cli("-m", *small, "steps=40", "log_every=10", "decay_frac=0.3,0.6", "out=調整")
    cli("report", "調整", "調整")  # with its name in the legend
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    entries = read_entries([Path("調整")])
    training, validation = loss_figure(read_curves(entries)).axes
    points = [tuple(line.get_xydata()[-1]) for line in training.lines]
    for entry in entries:
        bits = entry.val_bpb / entry.summary["val_loss"]
        assert (40, pytest.approx(bits * records(entry.folder.path)[-1]["loss"])) in points
    assert [line.get_xdata()[0] for line in training.lines if line.get_marker() == "o"] == [17]
    assert training.get_ylim() == validation.get_ylim()


def test_a_report_holds_no_absolute_path(cli, small, tmp_path):
    paths = [written(tmp_path / owner / "my text.txt", prose(300)) for owner in ("ann", "bob")]
    sweep = ["-m", *small, "steps=4", "data.path=" + ",".join(map(str, paths)), "out=sweep"]
    cli(*sweep)
    mixture = f"data.sources={{a:{{path:'{paths[0]}'}}}}"
    cli(*small[:-1], "steps=4", mixture, "out=mixed")
    cli("report", "sweep", "mixed")
    for text in (page(), page("sweep/report.html"), page("sweep/leaderboard.csv")):
        assert tmp_path.name not in text and "ann/my text.txt" in text and "bob/my text.txt" in text


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/home/ann/a.txt,/home/ann/books/*.md", "a.txt,*.md"),
        ("{one:{path:[/home/ann/a.txt,'/data/b c']}}", "{one:{path:[a.txt,'b c']}}"),
        (r"C:\Users\ann\model.py:Net", "model.py:Net"),
        ("hf://datasets/ann/books", "hf://datasets/ann/books"),
        ("books/a.txt", "books/a.txt"),
    ],
)
def test_only_absolute_paths_are_shortened(text, short):
    assert short_paths([text])(text) == short


@pytest.mark.parametrize("steps", [1, 7, 399, 400, 20_001])
def test_a_long_log_is_thinned_evenly_in_flat_memory(trained, steps):
    first, log = records(trained)[0], RunFolder(Path()).log
    log.path.write_text("".join(json.dumps(first | {"step": s}) + "\n" for s in range(steps)))
    tracemalloc.start()
    kept = [record["step"] for record in log.thinned(400)[0]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(steps, 200) <= len(kept) <= 400 and (kept[0], kept[-1]) == (0, steps - 1)
    assert len({b - a for a, b in itertools.pairwise(kept[:-1])}) <= 1 and peak < 6e6
