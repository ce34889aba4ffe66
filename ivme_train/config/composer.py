"""Composes a config, or the configs of a sweep, with Hydra."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal import utils as hydra_utils
from hydra._internal.hydra import Hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ivme_train.config.grid import columns_of, shown_value, sweep_parser
from ivme_train.config.ignored import key_of, refuse_ignored
from ivme_train.config.loader import Loader
from ivme_train.config.overrides import BUILT_IN, as_mixture, for_hydra, keys_set_by
from ivme_train.config.run import DEFAULT_STEPS, LENGTHS, Config, flatten
from ivme_train.errors import InputError, install_hint, suggest
from ivme_train.files import user_path

LAUNCHER_EXTRAS = {"joblib": "parallel", "submitit": "slurm"}


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"Cannot read {error.override}: {cause}. Put quotes inside the shell's around a value "
            "with special characters."
        ) from error
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        extra = LAUNCHER_EXTRAS.get(option.partition("_")[0])
        if group.partition("/")[0] == "data":
            typed = (error.missing_cfg_file or "").removeprefix("data/")
            advice = f"For your own text, use data.path={typed}"
            advice = advice if Path(typed).exists() else suggest(typed, error.options or (), advice)
            group, option = "ready dataset", typed
        elif group == "hydra/launcher" and extra:
            advice = f"It needs the '{extra}' extra. {install_hint(extra)}"
        else:
            advice = suggest(option, error.options) if error.options else "Check --config-dir."
        raise InputError(f"There is no {group or 'config'} named {option}. {advice}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = f"{error} {error.__cause__ or ''}".partition("\n    full_key")[0].strip()
        if ambiguous := re.search(r"Ambiguous value for argument '(.*)'", cause):
            cause = f"{ambiguous[1]} has several values. Add -m to sweep over them."
        elif rule := re.search(r"Could not override 'optim\.groups\.([^.']+)", cause):
            cause = (
                f"Cannot change optim.groups.{rule[1]}: there is no such group or setting yet. The "
                "usual groups are embedding, attention, mlp and norms. A leading + adds one."
            )
        raise InputError(cause) from error


class Composer:
    """Keeps clear of Hydra's global instance, so it also works inside another Hydra program."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "ivme-train")
        search_path = hydra_utils.create_config_search_path("pkg://ivme_train.conf")
        if config_dir is not None:
            search_path.prepend(
                "user", f"file://{_checked(user_path(config_dir))}", SearchPathQuery("schema")
            )
        self.loader = Loader(search_path)
        self.config_dir, self.name = config_dir, config_name or "config"
        self.groups = [group for group in self.loader.list_groups("") if group != "__pycache__"]

    def compose(self, arguments: Sequence[str], sweeping: bool = False) -> Composed:
        overrides = [for_hydra(argument, self.groups, sweeping) for argument in arguments]
        mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
        with hydra_errors():
            return Composed(self, self.loader.load_configuration(self.name, overrides, mode))

    def job(self, overrides: list[str], sweep: DictConfig) -> Composed:
        return Composed(self, self.loader.load_sweep_config(sweep, overrides))

    def config(self, arguments: Sequence[str]) -> Config:
        return self.compose(arguments).config()

    def show(self, flags: Namespace, parser: ArgumentParser) -> None:
        """Answers those of Hydra's own flags that print something and stop."""
        hydra = Hydra("ivme-train", self.loader)
        if flags.shell_completion:
            # Hydra would read a subcommand as an override.
            line = os.environ.get("COMP_LINE", "")
            os.environ["COMP_LINE"] = re.sub(r"^(\S+) (tune|plan|prepare)(?= )", r"\1", line)
            # Hydra's own parser cannot be built on Python 3.14, so ours reads the line.
            hydra_utils.get_args = lambda args=None: parser.parse_known_args(args)[0]
            try:
                hydra.shell_completion(self.name, flags.overrides)
            except ValueError as error:
                raise InputError(f"{error}. Try -sc install=bash, zsh or fish.") from error
            return
        overrides = [for_hydra(argument, self.groups) for argument in flags.overrides]
        root = logging.getLogger()
        with hydra_errors(), contextlib.ExitStack() as afterwards:
            afterwards.callback(root.setLevel, root.level)  # --info prints by logging
            afterwards.callback(setattr, root, "handlers", root.handlers[:])
            if flags.hydra_help:
                hydra.hydra_help(self.name, parser, flags)
            elif flags.info:
                hydra.show_info(flags.info, self.name, overrides)
            else:
                try:
                    hydra.show_cfg(self.name, overrides, flags.cfg, flags.package, flags.resolve)
                except SystemExit:  # Hydra has said that there is no such package
                    raise InputError("Give -p a section of the config, such as optim.") from None


def _checked(folder: Path) -> Path:
    """A copy of a built-in file, from any release, is harmless. One that was edited is not."""
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder. Check the path.")
    for built_in in BUILT_IN.rglob("*.yaml"):
        if (twin := folder / built_in.relative_to(BUILT_IN)).exists():
            with hydra_errors():
                theirs, ours = (flatten(yaml.safe_load(p.read_bytes())) for p in (twin, built_in))
            if any(
                ours.get(key, ...) != value for key, value in theirs.items() if key != "_target_"
            ):
                raise InputError(
                    f"{twin} has a built-in file's name and would be ignored. Rename it."
                )
    return folder


@dataclass(frozen=True)
class Composed:
    composer: Composer
    tree: DictConfig

    @property
    def overrides(self) -> list[str]:
        """As they were given: reading them one by one would resolve their interpolations."""
        return cast(list[str], OmegaConf.to_container(self.tree.hydra.overrides.task))

    @property
    def asks_for_a_sweep(self) -> bool:
        return bool(self.tree.hydra.mode == RunMode.MULTIRUN)

    @property
    def axes_in_file(self) -> list[str]:
        axes = self.tree.hydra.sweeper.get("params") or {}
        return [f"{key}={values}" for key, values in axes.items()]

    def config(self) -> Config:
        """Return the checked config of one run, and refuse an override that has no effect."""
        config = self._checked_config()
        refuse_ignored(config, _keys(self.overrides))
        return config

    def _checked_config(self) -> Config:
        with hydra_errors():
            values = {str(key): _resolved(self.tree[key]) for key in self.tree if key != "hydra"}
        if all(values.get(key) is None for key in (*LENGTHS, "init_from")):
            values["steps"] = DEFAULT_STEPS
        values["auto"] = values.get("auto") or None
        return Config.from_dict(values)

    def jobs(self) -> Iterator[tuple[list[str], dict[str, Any], Config]]:
        """Yield each job's overrides, swept values and config. The last key varies fastest."""
        parser = sweep_parser(self.composer.loader)
        parse = functools.cache(parser.parse_override)
        with hydra_errors():
            columns = columns_of(parser.parse_overrides([*self.axes_in_file, *self.overrides]))
        keys = [key_of(column[0]) for column in columns]
        swept = [i for i, column in enumerate(columns) if len(set(column)) > 1]
        # Composing is slow, so jobs that differ only in plain values take turns with one tree.
        plain = [i for i in swept if self._is_plain(columns[i], [*keys[:i], *keys[i + 1 :]])]
        trees: dict[tuple[str, ...], Composed] = {}
        for overrides in map(list, itertools.product(*columns)):
            try:
                with hydra_errors():
                    shape = tuple(overrides[i] for i in swept if i not in plain)
                    if shape not in trees:
                        trees[shape] = self.composer.job(overrides, self.tree)
                    for i in plain:
                        OmegaConf.update(trees[shape].tree, keys[i], parse(overrides[i]).value())
                    values = {keys[i]: shown_value(parse(overrides[i])) for i in swept}
                yield overrides, values, trees[shape]._checked_config()
            except InputError as error:
                where = " ".join(overrides[i] for i in swept)
                raise InputError(f"In the job {where}: {error}" if where else str(error)) from error

    def _is_plain(self, column: Sequence[str], other_keys: list[str]) -> bool:
        key = key_of(column[0])
        is_overlaid = any(
            k not in self.composer.groups and f"{key}.".startswith(f"{k}.") for k in other_keys
        )
        is_group = key.partition("@")[0] in self.composer.groups
        return not (is_overlaid or is_group or any(o[0] == "~" or "={" in o for o in column))


def _resolved(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _keys(overrides: Iterable[str]) -> list[str]:
    return [key for override in overrides for key in keys_set_by(override)]


def changed(saved: Config, arguments: Sequence[str]) -> Config:
    """Only what is typed here passes through OmegaConf, so ${...} in a saved config stays text."""
    overrides, typed_now = [for_hydra(argument, ()) for argument in arguments], OmegaConf.create()
    with hydra_errors():
        for override in OverridesParser.create().parse_overrides(overrides):
            key = override.key_or_group
            if key == "out" or key.startswith("hydra") or override.is_sweep_override():
                raise InputError(
                    f"resume continues one run in its own folder. Remove {override.input_line}."
                )
            OmegaConf.update(typed_now, key, override.value())
        values = saved.to_dict()
        if set(LENGTHS) & set(map(key_of, overrides)):
            values |= dict.fromkeys(LENGTHS)
        changes = _resolved(typed_now)
        if isinstance(data := changes.get("data"), dict) and data.get("sources"):
            values["data"] = as_mixture(values["data"], data["sources"])
        config = Config.from_dict(_merged(values, changes))
    refuse_ignored(config, _keys(overrides))
    return config


def _merged(base: object, changes: object) -> object:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes
