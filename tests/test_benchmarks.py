import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a peak down to a child")
def test_a_sides_peak_memory_leaves_out_the_process_that_started_it():
    side = "from benchmarks.common import peak_megabytes; print(peak_megabytes('cpu'))"
    parent = (
        "import subprocess, sys; held = b'1' * 10**9;"
        f"subprocess.run([sys.executable, '-c', {side!r}], check=True)"
    )
    scripts = Path(__file__).parents[1] / "scripts"
    assert 50 < int(subprocess.check_output([sys.executable, "-c", parent], cwd=scripts)) < 1000
