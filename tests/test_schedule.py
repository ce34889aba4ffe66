import dataclasses
import math

import pytest
from helpers import config_of, schedules
from hypothesis import given
from hypothesis import strategies as st

from ivme_train import wsd_lr_multiplier
from ivme_train.optim.schedule import Schedule


def schedule_for(*overrides):
    config = config_of(*overrides)
    return Schedule.from_options(config.schedule, config.steps, config.warmup, config.decay_frac)


def test_the_published_table():
    rates = [wsd_lr_multiplier(s, 6000) for s in (0, 50, 100, 1000, 4800, 5400, 5999, 6000)]
    assert rates == pytest.approx([0, 0.5, 1, 1, 1, 0.5, 1 / 1200, 0])


@pytest.mark.parametrize(
    ("overrides", "tail"),
    [
        ([], [1, 1, 1, 0.75, 0.5, 0.25]),
        (["schedule.final_lr_ratio=0.2"], [1, 1, 1, 0.8, 0.6, 0.4]),
        (["schedule.decay_shape=sqrt"], [1, 1, 1, 0.5, 0.292893, 0.133975]),
        (["schedule.decay_shape=cosine"], [1, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_decay_shapes(overrides, tail):
    schedule = schedule_for("steps=8", "warmup=2", "decay_frac=0.5", *overrides)
    assert list(map(schedule.multiplier, range(8))) == pytest.approx([0, 0.5, *tail], abs=1e-6)
    assert [schedule.phase(s) for s in (1, 2, 3, 4)] == ["warmup", "stable", "stable", "decay"]


def test_cosine_schedule():
    schedule = schedule_for("schedule=cosine", "steps=8", "warmup=2")
    tail = [(1 + math.cos(math.pi * i / 6)) / 2 for i in range(6)]
    assert list(map(schedule.multiplier, range(8))) == pytest.approx([0, 0.5, *tail])


def test_decay_starts_where_the_decimal_says():
    assert Schedule(1000, 10, 0.8).decay_start == 200
    assert wsd_lr_multiplier(200, 1000, 10, 0.8) == 1


def test_no_cliff_and_short_runs_decay():
    assert [wsd_lr_multiplier(s, 110) for s in (99, 100, 101)] == pytest.approx([0.99, 1, 0.9])
    assert wsd_lr_multiplier(49, 50) == pytest.approx(0.1)


def test_the_default_warmup_shrinks_in_short_runs(cli, small):
    for steps, warmup in ((50, 10), ("1e4", 100)):
        assert (
            f"warmup 1-{warmup},"
            in cli(*small, "warmup=null", f"steps={steps}", "dry_run=true").out
        )


@given(schedules, schedules)
def test_shared_steps_are_those_before_the_first_different_rate(one, other):
    shorter = min(one.steps, other.steps)
    differing = (s for s in range(shorter) if one.multiplier(s) != other.multiplier(s))
    assert one.shared_steps(other) == next(differing, shorter)


@given(schedules)
def test_an_open_length_stays_at_the_peak_and_shares_steps_until_a_decay(closed):
    endless = dataclasses.replace(closed, steps=None)
    assert [endless.multiplier(step) for step in (closed.warmup, 10**15)] == [1, 1]
    differing = (s for s in range(closed.steps) if closed.multiplier(s) != endless.multiplier(s))
    assert endless.shared_steps(closed) == next(differing, closed.steps)
    assert endless.shared_steps(endless) == math.inf


def test_a_percentage_is_refused():
    with pytest.raises(ValueError, match="decay_frac"):
        wsd_lr_multiplier(0, 100, decay_frac=20)


@given(st.integers(2, 300), st.integers(0, 300), st.floats(0, 1))
def test_rates_rise_to_one_and_then_only_fall(steps, warmup, decay_frac):
    rates = [wsd_lr_multiplier(s, steps, warmup, decay_frac) for s in range(steps)]
    peak = rates.index(1.0)
    assert rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True) and min(rates) >= 0
