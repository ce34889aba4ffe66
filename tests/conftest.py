import gc
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import SMALL, prose
from hydra._internal.core_plugins import importlib_resources_config_source as packaged
from hypothesis import settings

from ivme_train.cli.main import main
from ivme_train.training.learner import Learner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    os.environ["IVME_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))
    os.environ["COLUMNS"] = "80"
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def built_in_yaml_is_parsed_once():
    """Parsing it again for each command would be a tenth of the tests' time."""
    source, parsed = packaged.ImportlibResourcesConfigSource, {}
    real = source.load_config

    def load_config(self, config_path):
        if (key := (self.provider, self.path, config_path)) not in parsed:
            parsed[key] = pickle.dumps(real(self, config_path))
        return pickle.loads(parsed[key])

    source.load_config = load_config


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def small(tmp_path_factory, environment):
    """Overrides for a run that takes a fraction of a second."""
    text = tmp_path_factory.mktemp("text") / "prose.txt"
    text.write_text(prose(1500), encoding="utf-8")
    return [*SMALL, f"data.path={text}"]


@pytest.fixture(scope="session")
def tiny_text(small):
    """`small` without its model, for init_from."""
    return [option for option in small if not option.startswith("model.")]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, small):
    """A finished run. Copy it before changing it."""
    run = tmp_path_factory.mktemp("trained") / "run"
    assert main([*small, f"out={run}"]) == 0
    return run


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


@pytest.fixture
def steps_taken(monkeypatch):
    real, taken = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda self, *a: taken.append(1) or real(self, *a))
    return taken


@pytest.fixture(autouse=True)
def without_slow_trimmings(request, monkeypatch):
    """The figures and the closing sample take longer than a small run trains."""
    monkeypatch.setattr("ivme_train.api.SAMPLE_TOKENS", 4)
    if request.path.name != "test_report.py":
        monkeypatch.setattr("ivme_train.reporting.figures.figures", lambda entries: [])


@pytest.fixture
def cli(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == code, out + err
        return SimpleNamespace(out=out, err=err, text=out + err)

    return run


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of torch again
