import gc
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import preload  # noqa: F401
import pytest
from helpers import SMALL, prose
from hypothesis import settings

from ivme_train.cli.main import main
from ivme_train.training.trainer import Trainer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    os.environ["IVME_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))
    # Python 3.11 does not pass sys.path on to the fork server, which must find preload.py.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    os.environ["COLUMNS"] = "80"
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        os.environ.pop(name, None)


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
    real, taken = Trainer.train_step, []
    monkeypatch.setattr(Trainer, "train_step", lambda self, *a: taken.append(1) or real(self, *a))
    return taken


@pytest.fixture(autouse=True)
def without_slow_trimmings(request, monkeypatch):
    """The figures and the closing sample take longer than a small run trains."""
    monkeypatch.setattr("ivme_train.api.training.SAMPLE_TOKENS", 4)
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


def pytest_addoption(parser):
    parser.addoption("--integration", action="store_true", help="also run the integration tests")


def pytest_collection_modifyitems(config, items):
    """Leave out the integration tests, or start with them so that no worker idles at the end."""
    integration = [item for item in items if item.get_closest_marker("integration")]
    fast = [item for item in items if not item.get_closest_marker("integration")]
    if config.getoption("--integration"):
        items[:] = integration + fast
    else:
        config.hook.pytest_deselected(items=integration)
        items[:] = fast


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of torch again
