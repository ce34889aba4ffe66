"""The plan command."""

from __future__ import annotations

import dataclasses
import json
from argparse import Namespace
from typing import Any

from ivme_train.config.checks import Count, NonNegative, check
from ivme_train.config.composer import Composer
from ivme_train.config.ignored import key_of
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.planning.plan import plan
from ivme_train.planning.this_machine import this_machine
from ivme_train.reporting.plan import show_plan
from ivme_train.reporting.terminal import Terminal
from ivme_train.runtime.machine import Machine, described_machine

OWN_KEYS = ("machine", "devices", "price")


def plan_command(arguments: Namespace) -> int:
    own = {key_of(o): o.partition("=")[2] for o in arguments.overrides if key_of(o) in OWN_KEYS}
    overrides = [o for o in arguments.overrides if key_of(o) not in OWN_KEYS]
    config = Composer(arguments.config_dir, arguments.config_name).config(overrides)
    notes = Terminal(stderr=True)
    machine = (
        _described(own["machine"], config) if "machine" in own else this_machine(config, notes)
    )
    if "devices" in own:
        machine = dataclasses.replace(machine, devices=_number(Count, own, "devices"))
    price = _number(NonNegative, own, "price") if "price" in own else None
    figures = plan(config, machine, price, notes)
    if arguments.json:
        print(json.dumps(figures, indent=2))
    else:
        show_plan(figures)
    return 0


def _described(name: str, config: Config) -> Machine:
    machine = described_machine(name)
    for key in ("device", "precision"):
        if getattr(config, key) not in ("auto", getattr(machine, key)):
            raise InputError(
                f"The figures of machine={name} are for {key}={getattr(machine, key)}. Remove "
                f"{key}=, or describe the machine in a YAML file of your own."
            )
    return dataclasses.replace(machine, compile=machine.compile and bool(config.compile))


def _number(kind: Any, given: dict[str, str], key: str) -> Any:
    try:
        value = float(given[key])
    except ValueError:
        raise InputError(f"{key} must be a number, not {given[key]!r}.") from None
    return check(kind, value, key)
