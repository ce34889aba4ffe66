import math
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks import race

from ivme_train import IvmeError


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
