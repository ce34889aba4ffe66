import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.integration
def test_the_wheel_holds_every_module_and_config():
    wanted = {p.relative_to(ROOT).as_posix() for p in (ROOT / "ivme_train").rglob("*.py")}
    wanted |= {"ivme_train/runtime/machines.yaml", "ivme_train/runtime/cpp/product.h"}
    wanted |= {
        f"ivme_train/{p.relative_to(ROOT).as_posix()}" for p in (ROOT / "conf").rglob("*.yaml")
    }
    for folder in ("ivme_train", "conf"):
        shutil.copytree(ROOT / folder, folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, file)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "."],
        check=True,
    )
    (wheel,) = Path().glob("*.whl")
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
