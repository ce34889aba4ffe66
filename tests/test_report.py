import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import prose, records

from ivme_train.reporting.curves import loss_figure, read_curves
from ivme_train.runs.entries import read_entries

HOSTILE = ["=SUM(A1) $x$ [red]", "<img src=x onerror=document.title='run'>\x1b[2J"]


@pytest.fixture
def hostile_sweep(cli, small):
    for seed, name in enumerate(HOSTILE):
        Path(name).write_text(prose(300, seed), encoding="utf-8")
    paths = ",".join(f'"{name}"' for name in HOSTILE)
    return cli("-m", *small, f"data.path={paths}", "decay_frac=0.2,0.5", "out=sweep")


def test_names_stay_text(hostile_sweep):
    assert "[red]" in hostile_sweep.out and "\x1b" not in hostile_sweep.text
    with open("sweep/leaderboard.csv") as file:
        assert f"'{HOSTILE[0]}" in {row["data.path"] for row in csv.DictReader(file)}
    page = Path("sweep/report.html").read_text(encoding="utf-8")
    assert "<img" not in page and "<script" not in page and "$x$" in page
    assert not re.search(r"""(src|href)=["']?(http|//)""", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_renders_in_a_browser(hostile_sweep):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--user-data-dir=profile",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    address = Path("sweep/report.html").resolve().as_uri()
    dom = subprocess.run(
        ["chromium", *flags, address], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>sweep</title>" in dom and dom.count("<svg") == 4 and dom.count("<tr") == 6
    assert all(f">{text}</text>" in dom for text in ("gradient norm", "embedding", "decay_frac"))


def test_comparing_a_done_run_with_a_killed_one(cli, small, trained):
    cli(*small, "lr=0.01", "out=killed")
    Path("killed/summary.json").unlink()
    with open("killed/metrics.jsonl", "a") as log:
        log.write('{"step": 21, "lo')
    shown = cli("report", trained, "killed").out
    assert re.search(r"1 +run +0.02 +done", shown) and re.search(r"killed +0.01 +stopped", shown)
    assert Path("report.html").read_text(encoding="utf-8").count("<svg") >= 2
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
    subprocess.run(
        [sys.executable, "-m", "ivme_train", *small, "trackers=wandb", "out=run"], check=True
    )
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    content = stored.read_bytes()
    assert (
        b"update_ratio/mlp" in content
        and repr(records("run", "val_bpb")[-1]["val_bpb"]).encode() in content
    )


def test_a_missing_extra_prints_the_install_command(cli, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install "wandb' in cli(*small, "trackers=wandb", code=2).err


def test_curves_end_and_branch_where_the_runs_do_in_one_unit(cli, small, recwarn):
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
