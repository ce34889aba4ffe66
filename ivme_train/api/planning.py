"""What comes before a large run: estimating it, and preparing its data."""

from __future__ import annotations

import dataclasses
from typing import Any

from ivme_train.api.overrides import Overrides, PathName, as_list
from ivme_train.config.checks import Count, NonNegative, check
from ivme_train.config.composer import Composer
from ivme_train.config.ignored import key_of
from ivme_train.config.run import Config
from ivme_train.data.portable import refuse_occupied, write_prepared
from ivme_train.errors import InputError
from ivme_train.files import user_path
from ivme_train.planning.resolve import resolve_data
from ivme_train.reporting.data_overview import show_data, show_records
from ivme_train.reporting.terminal import Terminal
from ivme_train.runtime.machine import ANY_MACHINE, Machine, described_machine
from ivme_train.text import command_line

OWN_KEYS = ("machine", "devices", "price")


def plan(
    overrides: Overrides = (), *, config_dir: PathName | None = None, config_name: str | None = None
) -> dict[str, Any]:
    """Return a run's estimated time, memory, disk and cost. It also takes the keys in OWN_KEYS."""
    # These two need torch, which `prepare` does not wait for.
    from ivme_train.planning.plan import plan as estimate
    from ivme_train.planning.this_machine import this_machine

    listed = as_list(overrides)
    own = {key_of(o): o.partition("=")[2] for o in listed if key_of(o) in OWN_KEYS}
    settings = [override for override in listed if key_of(override) not in OWN_KEYS]
    config = Composer(config_dir, config_name).config(settings)
    notes = Terminal(stderr=True)
    if "machine" in own:
        machine = _described(own["machine"], config)
    else:
        machine = this_machine(config, notes)
    if "devices" in own:
        machine = dataclasses.replace(machine, devices=_number(Count, own, "devices"))
    price = _number(NonNegative, own, "price") if "price" in own else None
    return estimate(config, machine, price, notes)


def prepare(
    overrides: Overrides = (),
    *,
    show: int = 0,
    config_dir: PathName | None = None,
    config_name: str | None = None,
) -> None:
    """Tokenize the data into the cache, print its statistics, and with `out` write a folder."""
    config = Composer(config_dir, config_name).config(as_list(overrides))
    if show < 0:
        raise InputError(f"--show {show} is negative. Give the number of records.")
    folder = user_path(config.out) if config.out else None
    if folder:
        refuse_occupied(folder)
    terminal = Terminal()
    machine = None if config.auto else ANY_MACHINE  # only model=auto needs this one measured
    spec, data, steps = resolve_data(config, terminal, machine)
    show_data(terminal, data, spec, steps)
    show_records(terminal, data, spec.seq_len, show)
    for source in data.sources.values():
        is_cache = source.is_cache and not source.shards
        terminal.notice(f"{'Cache' if is_cache else 'Files'}: {source.folder}")
    if folder:
        with terminal.task("Writing the prepared folder"):
            write_prepared(data, spec.data, spec.seq_len, folder)
        terminal.notice("Copy the folder to any machine, and train on it with:")
        terminal.notice(f"  {command_line('ivme-train', f'data.path={folder}')}")


def _described(name: str, config: Config) -> Machine:
    """Return a named machine, unless the config asks for a device that its figures are not for."""
    machine = described_machine(name)
    for key in ("device", "precision"):
        if getattr(config, key) not in ("auto", getattr(machine, key)):
            raise InputError(
                f"The figures of machine={name} are for {key}={getattr(machine, key)}. Remove "
                f"{key}=, or describe the machine in a YAML file of your own."
            )
    return dataclasses.replace(machine, compile=machine.compile and bool(config.compile))


def _number(kind: Any, given: dict[str, str], key: str) -> Any:
    """Return the value of one of plan's own keys as a checked number."""
    try:
        value = float(given[key])
    except ValueError:
        raise InputError(f"{key} must be a number, not {given[key]!r}.") from None
    return check(kind, value, key)
