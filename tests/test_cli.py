import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import config_of, prose, summary
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ivme_train.cli.arguments import HELP
from ivme_train.config.overrides import BUILT_IN, quoted


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["lrr=1"], "Did you mean lr?"),
        (["+lrr=1"], "Did you mean lr?"),
        (["momentum=0.9"], "optim.muon.momentum"),
        (["optim.groups.mlp.lr_scal=2"], "optim.groups.mlp.lr_scale"),
        (["optim.groups.mpl.optimizer=adamw"], "no such group"),
        (["optim=muon_hybird"], "Did you mean muon_hybrid?"),
        (["hydra.run.dir=x"], "out="),
        (["lr=-1"], "lr must be a number above 0"),
        (["lr=nan"], "lr must be"),
        (["lr=fast"], "lr must be"),
        (["steps=2.5"], "whole number"),
        (["steps=true"], "whole number"),
        (["decay_frac=20"], "from 0 to 1"),
        (["optim.muon.ns_steps=0"], "ns_steps"),
        (["optim.adamw.betas=[0.9]"], "two numbers"),
        (["warmup=21"], "longer than steps"),
        (["seq_len=33"], "context"),
        (["model.heads=3"], "model.width"),
        (["model.kv_heads=4"], "must divide"),
        (["model.vocab_size=100"], "257"),
        (["model.pattern=ax"], "c for a convolution"),
        (["optim.groups.taps.lr_scale=2"], "no such part"),
        (["precision=fp8"], "bf16"),
        (["lr=0.1,0.2"], "Add -m"),
        (["lr=[0.1"], "Cannot read lr=[0.1"),
        (["lr", "0.1"], "KEY=VALUE"),
        (["optim=adamw", "adamw_lr=0.1"], "adamw_lr has no effect"),
        (["optim=adamw", "optim.muon.momentum=0.9"], "no group uses Muon"),
        (["schedule=cosine", "decay_frac=0.3"], "decay_frac has no effect"),
        (['+optim.groups.dead={match:"nothing.*",optimizer:muon}'], "dead matches no parameter"),
        (["~optim.groups.norms"], "matches blocks.0.attn_norm.weight"),
        (["optim.groups.norms.optimizer=muon"], "norms sends blocks.0.attn_norm.weight"),
        (["data.path=missing.txt"], "missing.txt"),
        (["data.encoding=klingon"], "data.encoding"),
        (["model.context=100000"], "one window"),
        (["tokenizer.name=bytes"], "model.vocab_size has no effect"),
        *(
            [(["device=cuda"], "device=cuda is not available")]
            if not torch.cuda.is_available()
            else []
        ),
    ],
)
def test_mistakes_exit_2_with_the_cause_and_leave_nothing(cli, small, arguments, says):
    assert says in cli(*small, *arguments, "out=run", code=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "name",
    [
        "my texts",
        "İvme",
        "a,b",
        "[draft]",
        "a=b",
        "~tmp",
        "it's #1 & (2)",
        "2024.10",
        "${HOME}",
        "a\\b",
        "null",
        "[red]*",
    ],
)
def test_paths_work_as_typed(cli, small, name):
    Path(name).mkdir()
    Path(name, "a.txt").write_text(prose(300), encoding="utf-8")
    shown = cli(*small, "steps=4", f"data.path={name}", f"out={name}.run").out
    assert f"{name}.run" in shown
    cli("resume", f"{name}.run", "steps=6")
    cli(
        *small,
        "steps=4",
        f"data.path={name}",
        "-m",
        "lr=0.01,0.02",
        f"out={name}.sweep",
        "dry_run=true",
    )
    assert summary(f"{name}.run")["steps"] == 6


@pytest.mark.parametrize(("content", "says"), [(None, "Cannot read"), ("{}", "not a valid")])
def test_a_tokenizer_that_cannot_be_opened(cli, tiny_text, content, says):
    if content:
        Path("mine.json").write_text(content)
    message = cli(*tiny_text, "tokenizer.name=mine.json", code=2).err
    assert says in message and "mine.json" in message


@given(st.text("ab\\'\"${} ,", min_size=1))
def test_quoted_text_comes_back_from_hydra_as_it_was(text):
    value = OverridesParser.create().parse_override(f"key={quoted(text)}").value()
    assert OmegaConf.create({"key": value}).key == text


def test_help_shows_true_defaults():
    shown = dict(re.findall(r"^  (\w+)=([\d.e-]+) ", HELP, re.MULTILINE))
    defaults = config_of("warmup=${schedule.default_warmup}").flat
    assert len(shown) > 4 and all(float(shown[key]) == defaults[key] for key in shown)


def test_lists_of_paths():
    assert config_of("data.path=[İ 1.txt, b/*.txt]").data.path == ("İ 1.txt", "b/*.txt")
    assert config_of("data.path=['a,b.txt','c']").data.path == ("a,b.txt", "c")


def test_a_users_own_option_file(cli):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/deep.yaml").write_text("defaults: [tiny, _self_]\nlayers: 9\n")
    shown = cli("--config-dir", "mine", "model=deep", "--cfg", "job").out
    assert yaml.safe_load(shown)["model"]["layers"] == 9
    Path("mine/model/deep.yaml").write_text("defaults: [tiny, _self_]\nlayer: 9\n")
    assert "model.layers?" in cli("--config-dir", "mine", "model=deep", code=2).err
    Path("mine/model/tiny.yaml").write_text("layers: 4 # as an older release had it\n")
    cli("--config-dir", "mine", "--cfg", "job")
    Path("mine/model/tiny.yaml").write_text("layers: 1\n")
    assert "Rename it" in cli("--config-dir", "mine", code=2).err


def test_every_built_in_option_composes():
    options = [f"{path.parent.name}={path.stem}" for path in BUILT_IN.glob("*/*.yaml")]
    assert len(options) > 10 and all(config_of(option).lr > 0 for option in options)


def test_a_short_run_of_the_owners_recipe_gets_the_hint_before_it_trains(cli, small):
    assert "Try adamw_lr=3e-3" in cli(*small, "optim=muon_hybrid", "dry_run=true").err
    for fed in ("optim=muon_tuned", "adamw_lr=3e-3", "steps=6000"):
        assert "adamw_lr" not in cli(*small, fed, "dry_run=true").text


def test_dry_run_shows_the_split_and_the_schedule(cli, small):
    shown = cli(*small, "decay_frac=0.9", "dry_run=true").out
    assert re.search(r"mlp +muon +6 +12,288", shown) and "decay 5-20" in shown
    assert "where the warm-up ends" in shown and not Path("outputs").exists()


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ivme_train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "decay_frac=" in result.stdout and not re.search(r"\| +(torch|hydra)\b", result.stderr)


@pytest.mark.integration
def test_the_live_display_fits_80_columns(small):
    import pty

    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "ivme_train", *small, "out=run"]
    process = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    raw = b""
    try:
        while chunk := os.read(reader, 65536):
            raw += chunk
    except OSError:
        pass
    assert process.wait() == 0
    screen = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", raw.decode())
    rows = re.findall(r"^(?:embedding|attention|mlp|norms) [^\r\n]*", screen, re.MULTILINE)
    assert len(rows[-2].split()) == 8 and max(map(len, rows)) <= 80
    assert "20/20" in screen and "tok/s" in screen and "▁" in screen and "…" not in screen
