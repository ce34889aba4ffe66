"""Hydra's config loader, with the rules that make a user's YAML file act like the command line."""

from __future__ import annotations

import dataclasses
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.default_element import ResultDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from ivme_train.config.ignored import key_of
from ivme_train.config.overrides import keys_set_by
from ivme_train.config.run import flatten
from ivme_train.migrations import is_stored_config, migrate

# Hydra's names for the places that hold our own files and its own.
BUILT_IN_PROVIDERS = ("main", "hydra", "schema")
# optim=muon_hybrid is an exact recipe, so model=auto leaves its values alone.
MUON_HYBRID_KEYS = {"lr", "adamw_lr", "optim.muon.weight_decay", "optim.adamw.weight_decay"}


class Loader(ConfigLoaderImpl):
    """Composes the built-in files, then the user's files, then the overrides.

    The key `auto` lists what model=auto chooses. The loader removes from it every key that the user
    has set, in a file or in an override, whatever its value.
    """

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        """Compose a config. With model=auto and no recipe, the recipe is quick."""
        # Hydra has no null for a group on the command line, but it is the recipe's default.
        overrides = ["~recipe" if override == "recipe=null" else override for override in overrides]
        tree = super().load_configuration(config_name, overrides, *args, **kwargs)
        if not tree.get("auto"):
            return tree

        choices = tree.hydra.runtime.choices
        if "recipe" in choices and choices.recipe is None:
            given = tree.hydra.overrides.task
            others = [override for override in overrides if key_of(override) != "recipe"]
            implied = ["recipe=quick", f"model={choices.model}", *others]
            tree = super().load_configuration(config_name, implied, *args, **kwargs)
            tree.hydra.overrides.task = given

        set_by_user = {key for override in overrides for key in keys_set_by(override)}
        if tree.hydra.runtime.choices.get("optim") == "muon_hybrid":
            set_by_user |= MUON_HYBRID_KEYS
        _remove_from_auto(tree, set_by_user)
        return tree

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        """Merge the user's files last, so that a built-in recipe cannot undo their values."""
        first, last, set_by_user = [], [], set[str]()
        for default in defaults:
            source = repo.load_config(str(default.config_path))
            if source is None or source.provider in BUILT_IN_PROVIDERS:
                first.append(default)
                continue
            loaded = self._load_single_config(default, repo)
            set_by_user.update(flatten(OmegaConf.to_container(loaded.config)))
            # A top-level file that puts _self_ first asks for its groups to override it.
            if default.primary and default is not defaults[-1]:
                first.append(default)
            else:
                last.append(default)
        tree = super()._compose_config_from_defaults_list(first + last, repo)
        _remove_from_auto(tree, set_by_user)
        return tree

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Load one file. A top-level file may be the config.yaml of a run, from any release."""
        loaded = super()._load_single_config(default, repo)
        if not default.primary or loaded.defaults_list:
            return loaded
        content: Any = OmegaConf.to_container(loaded.config)
        if not is_stored_config(content):
            return loaded
        migrated = migrate("config", content, f"{default.config_path}.yaml")
        return dataclasses.replace(loaded, config=OmegaConf.create(migrated))


def _remove_from_auto(tree: DictConfig, set_by_user: set[str]) -> None:
    """Take the user's keys off the list in `auto`, unless the user wrote that list."""
    if OmegaConf.is_list(tree.get("auto")) and "auto" not in set_by_user:
        tree.auto = [key for key in tree.auto if key not in set_by_user]
