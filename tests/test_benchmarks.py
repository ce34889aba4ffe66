import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from benchmarks import peer, peer_curves, race
from benchmarks.common import configured

from ivme_train import IvmeError
from ivme_train.hf.stock import llama_name
from ivme_train.model.build import new_model


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a peak down to a child")
def test_a_sides_peak_memory_leaves_out_the_process_that_started_it():
    side = "from benchmarks.common import peak_megabytes; print(peak_megabytes('cpu'))"
    parent = (
        "import subprocess, sys; held = b'1' * 10**9;"
        f"subprocess.run([sys.executable, '-c', {side!r}], check=True)"
    )
    scripts = Path(__file__).parents[1] / "scripts"
    assert 50 < int(subprocess.check_output([sys.executable, "-c", parent], cwd=scripts)) < 1000


def test_a_race_finds_the_step_that_reaches_a_score():
    curve = {step: 3 - 0.2 * math.log(step) for step in (500, 600, 700)}
    assert race.crossing(curve, 3 - 0.2 * math.log(640)) == pytest.approx(640)
    with pytest.raises(IvmeError, match="does not reach"):
        race.crossing(curve, 1)


@pytest.mark.parametrize(("rates", "warns"), [("4,1,2", False), ("2,4", True), ("1,2", True)])
def test_the_peer_races_at_its_best_rate(monkeypatch, capsys, rates, warns):
    monkeypatch.setattr(race, "peer_score", lambda settings: 1 + abs(float(settings[0][3:]) - 2))
    assert race._tuned_score([], rates) == 1
    assert ("at an end" in capsys.readouterr().out) == warns


def test_a_stored_curve_ends_where_the_usual_stack_ends(small, monkeypatch, tmp_path):
    """Both get the same first weights, so only rounding can part them."""
    settings = [*small, "optim=adamw", "decay_frac=0.6", "steps=40", "lr=0.01"]
    spec = configured(*settings)
    llama = peer.new_llama(spec)
    with torch.no_grad():
        for name, weight in new_model(spec.model, spec.seed).named_parameters():
            llama.get_parameter(llama_name(name)).copy_(weight)
    monkeypatch.setattr(peer, "new_llama", lambda _: llama)
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    expected = peer.score_llama(peer.train_llama(spec, lambda: None), spec)

    monkeypatch.setattr(peer_curves, "STORE", tmp_path / "curves.json")
    peer_curves.STORE.write_text("[]")
    assert peer_curves.peer_score(settings) == pytest.approx(expected, abs=1e-3)
    monkeypatch.delattr(peer_curves, "train")
    assert peer_curves.peer_score([*settings, "threads=1"]) == pytest.approx(expected, abs=1e-3)
