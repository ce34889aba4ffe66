"""Every command that writes replaces only what it wrote itself."""

from pathlib import Path

import pytest
from helpers import prose, snapshot, written

from ivme_train.errors import InputError
from ivme_train.outputs import replacing

THEIRS = {
    "notes.txt": "my notes\n",
    "more.jsonl": '{"id": 1, "text": "a"}\n',
    "rated.jsonl": '{"id": 1, "bytes": 2, "tokens": 1, "bpb": 3.0, "keep": true}\n',
    "page.html": "<!doctype html>\n<p>mine</p></html>\n",
}


@pytest.mark.parametrize(
    "command",
    [["score", "run", "a.txt"], ["report", "run"], ["export", "run", "--format", "hf", "--force"]],
    ids=lambda command: command[0],
)
def test_out_never_replaces_a_file_of_the_users_or_of_a_run(cli, run, command):
    written("a.txt", prose(30))
    Path("link").symlink_to("notes.txt")
    weights = next(run.glob("checkpoints/*/model.safetensors"))
    targets = [*(written(*item) for item in THEIRS.items()), "a.txt", "link", "run"]
    before = snapshot(".")
    for target in [*targets, weights, run / "metrics.jsonl"]:
        assert Path(target).resolve().name in cli(*command, "--out", target, code=2).err.replace(
            "link", "notes.txt"
        )
    assert snapshot(".") == before


def test_earlier_scores_and_reports_are_replaced_until_they_are_edited(cli, trained):
    for command in (["score", trained, written("a.txt", prose(30))], ["report", trained]):
        out = Path(f"{command[0]}.out")
        cli(*command, "--out", out)
        cli(*command, "--out", out)
        edited = out.read_text().replace("<body>", "<body>Mine.").replace('"id"', '"mine": 1, "id"')
        cli(*command, "--out", written(out, edited), code=2)
        assert out.read_text() == edited


def test_the_report_of_an_earlier_release_is_replaced(cli, trained):
    lead = "Ranked by validation bits per byte. Lower is better."
    written("old.html", f'<!doctype html>\n<html lang="en"><head></head>{lead}</html>\n')
    cli("report", trained, "--out", "old.html")
    assert "<table" in Path("old.html").read_text()


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(InputError), replacing("out", lambda path: False, "a test") as partial:
        partial.write_text("ours")
        written("out", "theirs")
    assert snapshot(".") == {Path("out"): b"theirs"}


def test_prepare_keeps_a_file_that_was_put_deep_in_its_folder(cli, small):
    for _ in ("new", "again"):
        cli("prepare", *small, "out=data")
    written("data/main.tokens/notes.txt", "mine")
    before = snapshot("data")
    assert "notes.txt" in cli("prepare", *small, "out=data", code=2).err
    assert snapshot("data") == before


@pytest.mark.parametrize("command", [[], ["-m"], ["tune"], ["prepare"]], ids=str)
def test_another_programs_folder_is_not_taken_for_ours(cli, small, command):
    layouts = [
        ["config.yaml", "checkpoints/last.ckpt"],
        ["config.yaml", "tokenizer.json", "metrics.jsonl"],
        ["config.yaml", "checkpoints/step-00000010/state.json"],
        ["sweep.json"],
        ["search.json"],
        ["leaderboard.csv"],
    ]
    for number, names in enumerate(layouts):
        for name in names:
            written(f"theirs{number}/{name}", '{"mine": 1}\n')
        before = snapshot(".")
        cli(*command, *small, f"out=theirs{number}", code=2)
        assert snapshot(".") == before, names


def test_a_leaderboard_with_a_column_of_the_users_is_kept(cli, small):
    command = ["-m", *small, "steps=4", "out=sweep"]
    cli(*command, "lr=0.01,0.02")
    board = Path("sweep/leaderboard.csv")
    cli(*command, "lr=0.01", "seed=0,1")
    header, *rows = board.read_text().splitlines()
    assert "seed" in header and len(rows) == 3
    written(board, "\n".join([f"{header},notes", *rows]))
    assert "not saved" in cli("resume", "sweep").err and "notes" in board.read_text()
