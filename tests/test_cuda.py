"""What only a real GPU can show. Without one, test_simulated_device.py covers most of the path."""

import pytest
import torch
from helpers import EVERY_LEVER, ROOT, outcome, records, summary

from ivme_train.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RECIPES = sorted({path.stem for path in (ROOT / "conf/recipe").glob("*.yaml")} - {"finetune"})
ON_GPU = ["device=cuda", "deterministic=true", "log_every=5"]


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_it_follows_the_cpu_and_extends_exactly(cli, small, trained, compiled):
    options = [*small, *ON_GPU, f"compile={compiled}"]
    cli(*options, "out=run")
    assert summary("run")["val_loss"] == pytest.approx(summary(trained)["val_loss"], rel=1e-3)
    cli("resume", "run", "steps=30")
    cli(*options, "steps=30", "out=fresh")
    assert outcome("run") == outcome("fresh")
    moved = cli("resume", "run", "steps=40", "device=cpu", "compile=false")
    assert "device cuda -> cpu" in moved.err


@pytest.mark.parametrize(
    "options",
    [EVERY_LEVER, ["precision=fp16"], ["precision=bf16"], *([f"recipe={r}"] for r in RECIPES)],
    ids=" ".join,
)
def test_a_captured_step_equals_a_launched_one(cli, small, options):
    options = [*small, *ON_GPU, *options, "micro_batch_size=2"]
    cli(*options, "out=captured")
    cli(*options, "cuda_graph=false", "out=launched")
    assert outcome("captured") == outcome("launched")
    assert summary("captured")["val_loss"] < records("captured")[0]["loss"] - 0.5
    assert cli("sample", "captured", "the", "--device=cuda", "--length=5").out.startswith("the")


@pytest.mark.parametrize("captured", ["true", "false"])
def test_a_steady_step_never_waits(cli, small, monkeypatch, captured):
    real = Trainer.train_step

    def step(trainer, number, *arguments):
        torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")
        try:
            return real(trainer, number, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", step)
    cli(*small, *EVERY_LEVER, "device=cuda", "log_every=5", f"cuda_graph={captured}", "out=run")
    assert summary("run")["status"] == "done"
