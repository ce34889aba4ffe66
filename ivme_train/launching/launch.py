"""From what was asked for to a finished run: lock the folder, resolve, and hand the engine a spec.

The command, Python, sweeps and Slurm all come through `launch`. It shows nothing itself.
"""

from __future__ import annotations

import contextlib

from ivme_train import targets
from ivme_train.config.run import Config
from ivme_train.events import Listener
from ivme_train.launching import engine
from ivme_train.launching.engine import Options
from ivme_train.planning.resolve import Resolved, resolve
from ivme_train.runs.claim import claim, output_path, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runtime.world import join_world
from ivme_train.training.failures import explaining
from ivme_train.training.listener import RunInfo, RunListener


def launch(config: Config, listener: RunListener, options: Options) -> Summary:
    targets.allow(config.targets)  # a command has asked for --trust before it passes on a saved one
    with contextlib.ExitStack() as held:
        world = held.enter_context(join_world(config.device))

        def claim_and_decide() -> engine.Decision | Summary:
            folder = _folder(config)
            held.enter_context(claim(folder.path))
            with explaining(folder):
                return engine.prepare(_resolved(config, folder, listener, options), options)

        decision = world.from_leader(claim_and_decide)
        if isinstance(decision, engine.Decision):
            return engine.execute(decision, world, listener, options)
        return decision


def preview(config: Config, listener: RunListener, options: Options) -> RunInfo:
    """The same checks and the same decision as `launch`, with nothing written but the cache."""
    targets.allow(config.targets)
    return engine.preview(_resolved(config, _folder(config), listener, options), options)


def _folder(config: Config) -> RunFolder:
    folder = RunFolder(output_path(config.out))
    if not folder.exists():
        refuse_foreign(folder.path, "run")
    return folder


def _resolved(config: Config, folder: RunFolder, listener: Listener, options: Options) -> Resolved:
    return resolve(config, folder, options.sources, listener, options.resuming)
