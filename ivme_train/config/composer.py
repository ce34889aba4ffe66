"""Turns KEY=VALUE arguments into a checked config, or into the configs of a sweep."""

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

from ivme_train.config.checks import Several, check
from ivme_train.config.grid import columns_of, shown_value, sweep_parser
from ivme_train.config.ignored import key_of, refuse_ignored
from ivme_train.config.loader import Loader
from ivme_train.config.overrides import BUILT_IN, for_hydra, keys_set_by
from ivme_train.config.run import DEFAULT_STEPS, LENGTHS, Config, flatten
from ivme_train.errors import InputError, install_hint, suggest
from ivme_train.files import absolute_pattern, user_path

LAUNCHER_EXTRAS = {"joblib": "parallel", "submitit": "slurm"}


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into an InputError that names a fix."""
    try:
        yield
    except OverrideParseException as error:
        raise InputError(_unreadable_override(error)) from error
    except MissingConfigException as error:
        raise InputError(_missing_option(error)) from error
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


def _unreadable_override(error: OverrideParseException) -> str:
    """Say why an override could not be parsed."""
    if in_function := re.search(r"while evaluating '.*?': (.*)", str(error)):  # such as range()
        return f"Cannot read {error.override}: {in_function[1]}."
    return (
        f"Cannot read {error.override}: {str(error).splitlines()[0]}. Put quotes inside the "
        "shell's around a value with special characters."
    )


def _missing_option(error: MissingConfigException) -> str:
    """Say which option of a group does not exist, and what the user may have meant."""
    path = error.missing_cfg_file or ""
    if path.startswith("data/"):
        name = path.removeprefix("data/")
        advice = f"For your own text, use data.path={name}"
        if not Path(name).exists():
            advice = suggest(name, error.options or (), advice)
        return f"There is no ready dataset named {name}. {advice}"

    group, _, option = path.rpartition("/")
    extra = LAUNCHER_EXTRAS.get(option.partition("_")[0])
    if group == "hydra/launcher" and extra:
        advice = f"It needs the '{extra}' extra. {install_hint(extra)}"
    elif error.options:
        advice = suggest(option, error.options)
    else:
        advice = "Check --config-dir."
    return f"There is no {group or 'config'} named {option}. {advice}"


class Composer:
    """Composes configs from conf/, an optional folder of the user's files, and overrides.

    It does not use Hydra's global instance, so it also works inside another Hydra program.
    """

    def __init__(
        self, config_dir: str | os.PathLike[str] | None = None, config_name: str | None = None
    ) -> None:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "ivme-train")
        search_path = hydra_utils.create_config_search_path("pkg://ivme_train.conf")
        if config_dir is not None:
            folder = user_path(config_dir)
            _check_config_dir(folder)
            search_path.prepend("user", f"file://{folder}", SearchPathQuery("schema"))
        self.loader = Loader(search_path)
        self.name = config_name or "config"
        self.groups = [group for group in self.loader.list_groups("") if group != "__pycache__"]

    def compose(self, arguments: Sequence[str], sweeping: bool = False) -> Composed:
        """Merge the files and the arguments, which with `sweeping` may have several values."""
        overrides = [for_hydra(argument, self.groups, sweeping) for argument in arguments]
        mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
        with hydra_errors():
            return Composed(self, self.loader.load_configuration(self.name, overrides, mode))

    def job(self, overrides: list[str], sweep: DictConfig) -> Composed:
        """Compose one job of a sweep, with the sweep's settings for Hydra itself."""
        return Composed(self, self.loader.load_sweep_config(sweep, overrides))

    def config(self, arguments: Sequence[str]) -> Config:
        """Return the checked config of one run."""
        return self.compose(arguments).config()

    def complete(self, overrides: list[str], parser: ArgumentParser) -> None:
        """Answer -sc: print a shell's completion script, or the completions of its line."""
        # Hydra would read a subcommand as an override.
        line = os.environ.get("COMP_LINE", "")
        os.environ["COMP_LINE"] = re.sub(r"^(\S+) (tune|plan|prepare)(?= )", r"\1", line)
        # Hydra's own parser cannot be built on Python 3.14, so ours reads the line.
        hydra_utils.get_args = lambda args=None: parser.parse_known_args(args)[0]
        try:
            Hydra("ivme-train", self.loader).shell_completion(self.name, overrides)
        except ValueError as error:
            raise InputError(f"{error}. Try -sc install=bash, zsh or fish.") from error

    def show(self, flags: Namespace, parser: ArgumentParser) -> None:
        """Answer --hydra-help, --info or --cfg as any Hydra program does."""
        hydra = Hydra("ivme-train", self.loader)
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


def _check_config_dir(folder: Path) -> None:
    """Refuse a folder in which an edited copy of a built-in file would be ignored."""
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder. Check the path.")
    for built_in in BUILT_IN.rglob("*.yaml"):
        twin = folder / built_in.relative_to(BUILT_IN)
        if not twin.exists():
            continue
        with hydra_errors():
            theirs = flatten(yaml.safe_load(twin.read_bytes()))
        ours = flatten(yaml.safe_load(built_in.read_bytes()))
        if any(key not in ours or ours[key] != value for key, value in theirs.items()):
            raise InputError(
                f"{twin} has a built-in file's name and would be ignored. Rename it or remove it."
            )


@dataclass(frozen=True)
class Composed:
    """What Hydra has composed, before it is checked against the schema."""

    composer: Composer
    tree: DictConfig

    @property
    def overrides(self) -> list[str]:
        """The overrides as they were given, with their interpolations unresolved."""
        return cast(list[str], OmegaConf.to_container(self.tree.hydra.overrides.task))

    @property
    def asks_for_a_sweep(self) -> bool:
        """Whether a file has set hydra.mode to MULTIRUN."""
        return bool(self.tree.hydra.mode == RunMode.MULTIRUN)

    @property
    def axes_in_file(self) -> list[str]:
        """The overrides that a file lists under hydra.sweeper.params."""
        axes = self.tree.hydra.sweeper.get("params") or {}
        return [f"{key}={values}" for key, values in axes.items()]

    def config(self) -> Config:
        """Return the checked config of one run, and refuse an override that has no effect."""
        config = self._checked_config()
        refuse_ignored(config, _keys(self.overrides))
        return config

    def _checked_config(self) -> Config:
        """Check the values. A run with no length and no parent gets the default steps."""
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
        """Return whether these overrides only assign a value that no other override touches."""
        key = key_of(column[0])
        is_overlaid = any(
            other not in self.composer.groups and f"{key}.".startswith(f"{other}.")
            for other in other_keys
        )
        is_group = key.partition("@")[0] in self.composer.groups
        reshapes = any(line.startswith("~") or "={" in line for line in column)
        return not (is_overlaid or is_group or reshapes)


def _resolved(value: Any) -> Any:
    """Return a node as plain data, with its interpolations filled in."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _keys(overrides: Iterable[str]) -> list[str]:
    """Return every dotted key that these overrides set."""
    return [key for override in overrides for key in keys_set_by(override)]


def changed(saved: Config, arguments: Sequence[str]) -> Config:
    """Return a saved config with the overrides of a resume applied. A new length replaces the old.

    Only the overrides pass through OmegaConf, so a ${...} in the saved config stays text.
    """
    overrides = [for_hydra(argument, ()) for argument in arguments]
    typed_now = OmegaConf.create()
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
        data = changes.get("data")
        if isinstance(data, dict) and data.get("sources"):
            values["data"] = _as_mixture(values["data"], data["sources"])
        config = Config.from_dict(_merged(values, changes))
    refuse_ignored(config, _keys(overrides))
    return config


def _as_mixture(saved: dict[str, Any], new_sources: Any) -> dict[str, Any]:
    """Move a run's data.path into data.sources, so that other sources can join it.

    It takes the name of the new source that has the same path, or else the name `main`.
    """
    if saved["sources"] or not isinstance(new_sources, dict):
        return saved
    if not saved["path"]:
        raise InputError(
            "A run on the built-in text takes no sources. Start from it with init_from=."
        )

    def has_the_same_path(source: Any) -> bool:
        if not (isinstance(source, dict) and source.get("path")):
            return False
        paths = check(Several[Any], source["path"])
        return [absolute_pattern(str(path)) for path in paths] == list(saved["path"])

    name = next((name for name in new_sources if has_the_same_path(new_sources[name])), "main")
    source = {key: saved[key] for key in ("path", "val_path")}
    return saved | {"path": None, "val_path": None, "sources": {name: source}}


def _merged(base: object, changes: object) -> object:
    """Return `base` with `changes` laid over it, merging nested mappings."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes
