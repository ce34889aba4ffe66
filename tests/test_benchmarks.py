import math
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks import race


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a peak down to a child")
def test_a_sides_peak_memory_leaves_out_the_process_that_started_it():
    side = "from benchmarks.common import peak_megabytes; print(peak_megabytes('cpu'))"
    parent = (
        "import subprocess, sys; held = b'1' * 10**9;"
        f"subprocess.run([sys.executable, '-c', {side!r}], check=True)"
    )
    scripts = Path(__file__).parents[1] / "scripts"
    assert 50 < int(subprocess.check_output([sys.executable, "-c", parent], cwd=scripts)) < 1000


@pytest.mark.parametrize("first", [300, 700, 2000])
def test_a_race_finds_the_steps_that_reach_a_score(first):
    def score(settings):
        return 3 - 0.2 * math.log(int(settings[-1].removeprefix("steps=")))

    steps = race._steps_to_reach(score(["steps=640"]), score, ["recipe=quick"], first, 1.5)
    assert steps == pytest.approx(640)


@pytest.mark.parametrize(("rates", "warns"), [("4,1,2", False), ("2,4", True), ("1,2", True)])
def test_the_peer_races_at_its_best_rate_with_every_seed(monkeypatch, capsys, rates, warns):
    def score(settings, _):
        rate, seed = (float(setting.split("=")[1]) for setting in settings)
        return abs(rate - 2) + seed

    monkeypatch.setattr(race, "_peer_score", score)
    assert race._tuned_score([], rates, ["seed=0", "seed=3"], Path()) == 1.5
    assert ("at an end" in capsys.readouterr().out) == warns
