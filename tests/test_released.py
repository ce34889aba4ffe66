"""What the releases gave their users. The fixtures were written by them, and never change."""

import inspect
import shutil
from pathlib import Path

import pytest
import torch
from helpers import read_json, records, summary

import ivme_train
from ivme_train.cli.arguments import parse
from ivme_train.training.trainer import Trainer

FIXTURES = Path(__file__).parent / "fixtures"
PUBLIC = read_json(FIXTURES / "public-names.json")


@pytest.mark.parametrize("name", PUBLIC["names"])
def test_exports_keep_their_arguments(name):
    assert name in ivme_train.__all__
    if released := PUBLIC["names"][name]:
        now = [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(getattr(ivme_train, name)).parameters.values()
        ]
        assert now[: len(released)] == released
        assert all(default is not None for _, _, default in now[len(released) :])


@pytest.mark.parametrize("command", PUBLIC["flags"])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        parse([*command.split(), "--help"])
    shown = capsys.readouterr().out
    assert {flag for flag in PUBLIC["flags"][command] if flag not in shown} <= {"--resolve"}


def test_a_released_run_resumes_and_keeps_its_fields(cli):
    """It was stopped at step 8 of 20. Other CPUs round differently."""
    run = Path(shutil.copytree(FIXTURES / "format-1", "run"))
    expected, fields = read_json(run / "expected.json"), set(summary(run)) - {"signal"}
    first = records(run)[-1]
    assert ivme_train.load(run)[0](torch.tensor([[1, 2]])).shape[:2] == (1, 2)
    assert "from step 8" in cli("resume", run).out
    assert [r["loss"] for r in records(run)] == pytest.approx(expected["losses"], rel=1e-4)
    assert summary(run)["val_bpb"] == pytest.approx(expected["val_bpb"], rel=1e-4)
    last = records(run)[-1]
    assert fields <= set(summary(run)) and set(first) <= set(last)
    assert set(first["groups"]["mlp"]) <= set(last["groups"]["mlp"])


@pytest.mark.parametrize("name", ["text", "chat"])
def test_a_run_of_data_version_2_resumes_on_its_own_split_and_tokens(cli, name):
    """The chat run is fine-tuned on records with fields that version 2 does not read."""
    run = Path(shutil.copytree(FIXTURES / "data-version-2", "moved"), name)
    expected, before = read_json(run / "expected.json"), summary(run)["data"]
    assert "from step 8" in cli("resume", run).out
    assert before.items() <= summary(run)["data"].items()
    assert [r["loss"] for r in records(run)] == pytest.approx(expected["losses"], rel=1e-4)
    assert summary(run)["val_bpb"] == pytest.approx(expected["val_bpb"], rel=1e-4)


@pytest.fixture
def released_sweep():
    """Its jobs, and the overrides that they share."""
    shutil.copytree(FIXTURES / "format-1-sweep", ".", dirs_exist_ok=True)
    jobs = read_json(Path("sweep/sweep.json"))["jobs"]
    return jobs, [o for o in jobs[0]["overrides"] if not o.startswith(("lr=", "decay_", "out="))]


def test_rerunning_a_released_sweep_trains_nothing(cli, released_sweep, monkeypatch):
    before, common = released_sweep
    monkeypatch.delattr(Trainer, "step")
    cli("-m", *common, "lr=0.01,0.02", "decay_frac=0.2,0.5", "out=sweep")
    after = read_json(Path("sweep/sweep.json"))["jobs"]
    assert [{key: job[key] for key in before[0]} for job in after] == before


def test_the_same_command_gives_the_released_weights(cli, released_sweep):
    before, common = released_sweep
    cli("-m", *common, "lr=0.01,0.02", "decay_frac=0.2,0.5", "data.version=2", "out=again")
    for job in before:
        old, new = (ivme_train.load(Path(sweep, job["dir"]))[0] for sweep in ("sweep", "again"))
        torch.testing.assert_close(new.state_dict(), old.state_dict(), atol=1e-4, rtol=0)
