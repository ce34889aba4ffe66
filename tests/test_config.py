"""A value means the same in a YAML file, on the command line, in a sweep and from Python."""

from decimal import Decimal

import pytest
import yaml
from helpers import ROOT, config_of, written
from hypothesis import given
from hypothesis import strategies as st

from ivme_train.config.composer import Composer
from ivme_train.config.grid import columns_of, sweep_parser
from ivme_train.config.overrides import from_mapping
from ivme_train.errors import InputError
from ivme_train.runs.folder import RunFolder


def jobs_of(*overrides, **flags):
    return [job[2] for job in Composer(**flags).compose(overrides, sweeping=True).jobs()]


def from_file(settings, *overrides, defaults=()):
    written(
        "mine/top.yaml", yaml.safe_dump({"defaults": ["config", *defaults, "_self_"]} | settings)
    )
    return Composer("mine", "top").config(overrides)


@pytest.mark.parametrize(
    ("settings", "typed", "beside"),
    [
        ({"steps": 500}, ["steps=500"], ["recipe=finetune", "init_from=parent"]),
        ({"eval_every": 250}, ["eval_every=250"], []),
        ({"data": {"prefer_conversations": False}}, ["data.prefer_conversations=false"], []),
        # These are the values that the built-in files have too.
        ({"lr": 0.009, "model": {"width": 128}}, ["lr=9e-3", "model={width:128}"], ["model=auto"]),
    ],
)
def test_a_value_means_the_same_wherever_it_is_set(settings, typed, beside):
    config = config_of(*beside, *typed)
    assert config != config_of(*beside)
    assert from_file(settings, *beside) == config
    assert config_of(*beside, *from_mapping(settings)) == config
    assert jobs_of(*beside, *typed, "seed=0,1")[0] == config


def test_steps_in_a_file_are_a_length_like_any_other():
    with pytest.raises(InputError, match="not steps and minutes"):
        from_file({"steps": 500}, "minutes=1")
    assert from_file({"steps": 500}, "minutes=1", "steps=null") == config_of("minutes=1")


def test_conversations_are_preferred_unless_the_user_says_otherwise():
    def prefers(*overrides):
        return config_of(*overrides).data.prefers_conversations

    assert prefers() and not prefers("data.prefer_conversations=false")
    assert not prefers("data.text_field=text")
    assert prefers("data.text_field=text", "data.prefer_conversations=true")


def test_model_auto_implies_the_quick_recipe_on_every_path(cli):
    quick = config_of("model=auto", "recipe=quick")
    assert quick.counts.init and "model.width" in quick.auto
    assert config_of("model=auto") == config_of(*from_mapping({"model": "auto"})) == quick
    assert from_file({}, defaults=[{"override model": "auto"}]) == quick
    assert jobs_of("model=auto,tiny") == [quick, config_of()]
    assert jobs_of("recipe=null,quick") == [config_of(), config_of("recipe=quick")]
    assert "init: true" in cli("model=auto", "--cfg", "job", "-p", "counts").out
    written("mine/model/narrow.yaml", "defaults: [auto, _self_]\nwidth: 64\n")
    assert Composer("mine").config(["model=narrow"]) == config_of("model=auto", "model.width=64")


def test_a_printed_config_gives_the_same_config_again(cli):
    written("mine/top.yaml", cli("model=auto", "lr=0.5", "minutes=3", "--cfg", "job").out)
    assert Composer("mine", "top").config([]) == config_of("model=auto", "lr=0.5", "minutes=3")


def test_the_config_of_any_releases_run_serves_as_a_users_file(trained):
    # Sweeps and searches repeat their configs, and lie deeper.
    stored = [*(ROOT / "tests/fixtures").glob("*/*/config.yaml"), trained / "config.yaml"]
    stored += (ROOT / "tests/fixtures").glob("*/config.yaml")
    assert len(stored) > 5
    for path in stored:
        written("mine/top.yaml", path.read_bytes())
        config = Composer("mine", "top").config(["seed=7"])
        saved = RunFolder(path.parent).spec()
        assert (config.model, config.optim, config.seed) == (saved.model, saved.optim, 7)


def test_a_users_option_file_wins_over_the_recipe_as_an_override_does():
    written("mine/model/deep.yaml", "defaults: [quick, _self_]\nlayers: 3\npattern: cca\n")
    typed = config_of("recipe=quick", "model.layers=3", "model.pattern=cca")
    assert Composer("mine").config(["recipe=quick", "model=deep"]) == typed


@pytest.mark.parametrize("beside", [[], ["recipe=quick"], ["model=auto"]])
def test_muon_hybrid_is_the_owners_recipe(beside):
    config = config_of(*beside, "optim=muon_hybrid")
    muon, adamw = config.optim.muon, config.optim.adamw
    assert (config.lr, muon.momentum, muon.ns_steps, muon.weight_decay) == (0.02, 0.95, 5, 0)
    assert (config.adamw_lr, adamw.betas, adamw.weight_decay) == (3e-4, (0.9, 0.95), 0.1)
    assert (config.schedule.default_warmup, config.decay_frac) == (100, 0.2)
    assert {rule.lr_scale for name, rule in config.optim.groups.items() if name != "taps"} == {1}
    assert not [key for key in config.auto or () if key.endswith(("lr", "weight_decay"))]


def test_the_docs_table_of_optimizers_is_true():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    rows = page.partition("### Optimizers")[2].partition("###")[0].strip().splitlines()[4:]
    assert len(rows) == len(list((ROOT / "conf/optim").glob("*.yaml")))
    for name, _, *numbers in (row.split("|")[1:-1] for row in rows):
        config = config_of(f"optim={name.strip(' `')}")
        real = [config.lr, config.adamw_lr, config.schedule.default_warmup, config.decay_frac]
        assert [float(number) if number.strip() else None for number in numbers] == real


def test_the_default_is_the_tuned_hybrid_on_the_tiny_model():
    assert config_of() == config_of("optim=muon_tuned", "model=tiny", "steps=500")


def test_an_override_with_no_effect_is_refused_inside_a_mapping_too():
    with pytest.raises(InputError, match=r"optim\.muon\.momentum has no effect"):
        config_of("optim=adamw", "optim={muon:{momentum:0.5}}")


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.sources={x:{path:x.txt}}", "data.sources={y:{path:y.txt}}"],
        ["optim.muon.momentum=0.1", "optim.muon={momentum:0.2}", "optim.muon.momentum=0.3"],
        ["optim.muon={momentum:0.2}", "optim.muon={ns_steps:2}", "lr=0.1", "lr=0.2"],
    ],
)
def test_repeated_overrides_combine_in_a_sweep_as_in_one_run(overrides):
    alone = [config_of(*overrides, f"seed={seed}") for seed in (0, 1)]
    assert jobs_of(*overrides, "seed=0,1") == alone


def test_a_glob_sweeps_the_options_of_a_group():
    assert [job.adamw_lr for job in jobs_of("optim=glob(muon_*)")] == [3e-4, 0.015]


hundredths = st.integers(-99, 99)


@given(hundredths, hundredths, hundredths.filter(bool), st.booleans())
def test_a_range_has_its_decimal_values_in_any_order(start, stop, step, reverse):
    expected = [f"x={float(Decimal(n) / 100)}" for n in range(start, stop, step)]
    if not expected:
        return
    parse, typed = (
        sweep_parser(None).parse_override,
        f"range({start / 100},{stop / 100},{step / 100})",
    )
    assert columns_of([parse(f"x={typed}")]) == [expected]
    in_order = expected if (step < 0) == reverse else expected[::-1]
    assert columns_of([parse(f"x=sort({typed},reverse={reverse})")]) == [in_order]


@pytest.mark.parametrize(
    ("axis", "says"),
    [("range(1,1)", "no values"), ("range(0,1,0)", "cannot be 0"), ("range(1e99)", "10,000")],
)
def test_a_range_that_cannot_be_swept_is_refused(axis, says):
    with pytest.raises(InputError, match=says):
        jobs_of(f"seed={axis}")
