"""A saved run may be a stranger's, so the code that it names runs only with --trust."""

from __future__ import annotations

from collections.abc import Iterable

from ivme_train import targets
from ivme_train.config.run import Config
from ivme_train.errors import InputError


def foreign_targets(config: Config) -> set[str]:
    named = {target for target in config.targets if not targets.is_built_in(target)}
    return named | ({config.schedule.custom["_target_"]} if config.schedule.custom else set())


def require_trust(saved: Iterable[Config], is_trusted: bool) -> None:
    named = sorted(set().union(*map(foreign_targets, saved)))
    if named and not is_trusted:
        raise InputError(
            f"Resuming would import and run {', '.join(named)}. If you trust that, add --trust."
        )
    targets.allow(named)
