"""Runs a sweep's jobs through Hydra's launchers. Users' configs name this module."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml
from hydra import version
from hydra._internal import utils as hydra_utils
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ivme_train.composing.overrides import BUILT_IN, as_mixture, for_hydra, quoted, with_defaults_yielding
from ivme_train.config.ignored import key_of, refuse_ignored
from ivme_train.config.run import LENGTHS, SIZED_KEYS, Config, flatten
from ivme_train.errors import InputError, IvmeError, install_hint, suggest
from ivme_train.files import user_path
from ivme_train.runtime.launch import available_cores

from ivme_train.composing.composer import Composed as Composed, Composer as Composer, changed as changed, hydra_errors

if TYPE_CHECKING:
    from ivme_train.planning.task import Launch, Task

SMALL_MODEL, JOBS_A_GPU = 10**7, 4  # such a model leaves a GPU mostly idle


class TrunkSweeper:
    """Launches a wave at a time, so that branches find their trunk trained."""

    def __init__(self, composed: Composed, jobs: int, configs: Sequence[Config]) -> None:
        import torch

        from ivme_train.model.size import parameter_count

        self._composed, launcher = composed, composed.tree.hydra.launcher
        self.shares_trunks = composed.tree.hydra.sweeper._target_.endswith(".TrunkSweeper")
        self.kind: Launch = "here"
        self.workers, self.reserves_gpu, self._added = 1, False, set[str]()
        if "submitit" in launcher._target_:
            self.kind, self.workers = "submitit", min(jobs, launcher.get("array_parallelism", jobs))
            gpu_keys = ("gpus_per_node", "gpus_per_task", "gres")
            self.reserves_gpu = "Slurm" in launcher._target_ and any(map(launcher.get, gpu_keys))
        elif "joblib" in launcher._target_:
            gpus = torch.cuda.device_count() if composed.tree.device != "cpu" else 0
            is_small = all(
                not (c.init_from or c.auto or c.model._target_)
                and parameter_count(c.model) < SMALL_MODEL
                for c in configs
            )
            sharing = max(gpus, min(gpus * JOBS_A_GPU, available_cores())) if is_small else gpus
            everything = sharing or available_cores()
            wanted = launcher.n_jobs if launcher.n_jobs > 0 else everything + 1 + launcher.n_jobs
            launcher.n_jobs = max(1, min(jobs, wanted))
            self.kind, self.workers = "joblib", launcher.n_jobs

    def launch(self, task: Task) -> list[str | None]:
        tree = self._composed.tree
        # Launchers compose each job again. Hydra must make no folders of its own.
        for key, value in (("dir", str(task.sweep)), ("subdir", ".")):
            if (override := f"hydra.sweep.{key}={quoted(value)}") not in self._added:
                self._added.add(override)
                tree.hydra.overrides.hydra.append(override)
            with open_dict(tree):
                tree.hydra.sweep[key] = value.replace("${", r"\${")
        callbacks, plugins = Callbacks(tree), Plugins.instance()
        make = plugins.instantiate_launcher if self.shares_trunks else plugins.instantiate_sweeper
        with hydra_errors():
            plugin: Any = make(
                hydra_context=HydraContext(self._composed.composer.loader, callbacks),
                task_function=functools.partial(_call, task),
                config=tree,
            )
        callbacks.on_multirun_start(config=tree, config_name=tree.hydra.job.config_name)
        returns: list[JobReturn] = []
        try:
            if self.shares_trunks:
                for wave in itertools.takewhile(lambda _: not task.must_stop(), task.waves):
                    # A saved sweep's overrides are someone else's text, and are not composed.
                    lines = [[] if work.request.dir else work.request.overrides for work in wave]
                    returns += plugin.launch(lines, len(returns))
            else:
                returns += itertools.chain(*plugin.sweep(self._composed.overrides))
        except Exception as error:
            if not task.must_stop():
                raise IvmeError(
                    f"The launcher failed: {error}\nFinish the rest with: {task.resume_command}"
                ) from error
        callbacks.on_multirun_end(config=tree, config_name=tree.hydra.job.config_name)
        return [job.return_value for job in returns]


def _call(task: Task, _composed: DictConfig) -> str | None:
    return task.run(HydraConfig.get().job.num)
