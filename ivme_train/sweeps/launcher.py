"""Runs a sweep's jobs through Hydra's launchers: in this process, with joblib or on Slurm."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from ivme_train.cache import cache_path
from ivme_train.config.composer import Composed, hydra_errors
from ivme_train.config.overrides import (
    quoted,
)
from ivme_train.config.run import Config
from ivme_train.errors import IvmeError
from ivme_train.events import Listener
from ivme_train.files import remove
from ivme_train.model.size import parameter_count
from ivme_train.planning.this_machine import this_machine
from ivme_train.runtime.launch import available_cores
from ivme_train.runtime.machine import ANY_MACHINE, Machine
from ivme_train.sweeps.task import Launch, Task

# A model with fewer parameters than this leaves a GPU mostly idle, so several jobs share one.
SMALL_MODEL = 10**7
JOBS_PER_GPU = 4


class TrunkSweeper:
    """Hands jobs to a Hydra launcher a wave at a time, so that branches find their trunk."""

    def __init__(self, composed: Composed, jobs: int, configs: Sequence[Config]) -> None:
        self._composed = composed
        self._hydra_paths: dict[str, str] = {}
        self._machines: dict[Hashable, Machine] = {}
        # The sweeper's class is never imported, so a config may name it under any module.
        self.shares_trunks = composed.tree.hydra.sweeper._target_.endswith(".TrunkSweeper")
        self.kind: Launch = "here"
        self.workers = 1
        self.reserves_gpu = False
        launcher = composed.tree.hydra.launcher
        if "submitit" in launcher._target_:
            self.kind = "submitit"
            self.workers = min(jobs, launcher.get("array_parallelism", jobs))
            gpu_keys = ("gpus_per_node", "gpus_per_task", "gres")
            self.reserves_gpu = "Slurm" in launcher._target_ and any(map(launcher.get, gpu_keys))
        elif "joblib" in launcher._target_:
            wanted = launcher.n_jobs
            if wanted <= 0:  # As in joblib, -1 is all workers and -2 is all but one.
                wanted += 1 + _workers_here(composed.tree.device, configs)
            launcher.n_jobs = max(1, min(jobs, wanted))
            self.kind = "joblib"
            self.workers = launcher.n_jobs

    def machine(self, config: Config, listener: Listener) -> Machine | None:
        """Return the machine to plan a job for, or None for this one.

        Where the size or the length of a job depends on the machine, a short job measures a worker.
        """
        if self.kind != "submitit":
            return None
        if not (config.auto or config.minutes):
            return ANY_MACHINE
        if config.dry_run:
            listener.warning("A dry run sends no job to a worker, so its sizes are for this host.")
            return None
        if self.reserves_gpu and config.device == "auto":
            config = Config.of(config, device="cuda")
        key = config.device, config.precision, config.compile, config.threads
        if key not in self._machines:
            listener.notice("A short job measures a worker, so that the runs are sized for it.")
            folder = cache_path("probes", uuid.uuid4().hex)
            try:
                (job,) = self._plugin(folder, functools.partial(_probe, config)).launch([[]], 0)
                self._machines[key] = job.return_value
            except Exception as error:
                raise IvmeError(
                    f"Measuring a worker failed: {error}\nIts logs are in {folder}"
                ) from error
            remove(folder)
        return self._machines[key]

    def _plugin(self, folder: Path, function: Callable[[DictConfig], object]) -> Any:
        """Return Hydra's launcher for `function`, with `folder` as the place for its own files."""
        tree = self._composed.tree
        # Launchers compose each job again. Hydra must make no folders of its own.
        for key, value in (("dir", str(folder)), ("subdir", ".")):
            if self._hydra_paths.get(key) != value:
                self._hydra_paths[key] = value
                tree.hydra.overrides.hydra.append(f"hydra.sweep.{key}={quoted(value)}")
            with open_dict(tree):
                tree.hydra.sweep[key] = value.replace("${", r"\${")
        with hydra_errors():
            context = HydraContext(self._composed.composer.loader, Callbacks(tree))
            return Plugins.instance().instantiate_launcher(
                hydra_context=context, task_function=function, config=tree
            )

    def launch(self, task: Task) -> list[str | None]:
        """Run the task's jobs, a wave at a time, and return each job's error or None."""
        tree = self._composed.tree
        plugin = self._plugin(task.sweep, functools.partial(_call, task))
        callbacks = Callbacks(tree)
        callbacks.on_multirun_start(config=tree, config_name=tree.hydra.job.config_name)
        returns: list[JobReturn] = []
        try:
            for wave in task.waves:
                if task.must_stop():
                    break
                # A saved sweep's overrides are someone else's text, and are not composed.
                lines = [[] if work.request.dir else work.request.overrides for work in wave]
                returns += plugin.launch(lines, len(returns))
        except Exception as error:
            if not task.must_stop():
                raise IvmeError(
                    f"The launcher failed: {error}\nFinish the rest with: {task.resume_command}"
                ) from error
        callbacks.on_multirun_end(config=tree, config_name=tree.hydra.job.config_name)
        return [job.return_value for job in returns]


def _workers_here(device: str, configs: Sequence[Config]) -> int:
    """Return how many of these jobs this host can run side by side."""
    gpus = torch.cuda.device_count() if device != "cpu" else 0
    if not gpus:
        return available_cores()
    are_small = all(
        not (config.init_from or config.auto or config.model._target_)
        and parameter_count(config.model) < SMALL_MODEL
        for config in configs
    )
    return max(gpus, min(gpus * JOBS_PER_GPU, available_cores())) if are_small else gpus


def _probe(config: Config, _composed: DictConfig) -> Machine:
    return this_machine(config, Listener())


def _call(task: Task, _composed: DictConfig) -> str | None:
    return task.run(HydraConfig.get().job.num)
