"""The `watch` section. conf/config.yaml has the meaning of each key."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ivme_train.config.checks import Count, Section, Several, Text


@dataclass(frozen=True)
class WatchConfig(Section):
    tasks: Several[Text] | None = None
    prompts: Several[Text] | None = None
    every: Count | None = None
    limit: Count = 100
    length: Count = 60

    @property
    def is_on(self) -> bool:
        return bool(self.tasks or self.prompts)

    @property
    def task_folders(self) -> set[str]:
        """Task definitions can run Python, so these need the same trust as a _target_."""
        return {task for task in self.tasks or () if os.path.isdir(task)}
