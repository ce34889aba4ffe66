"""The `watch` section. conf/config.yaml has the meaning of each key."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ivme_train.config.checks import Count, Section, Several, Text


@dataclass(frozen=True)
class WatchConfig(Section):
    """The samples and benchmark scores that a run logs while it trains."""

    tasks: Several[Text] | None = None
    prompts: Several[Text] | None = None
    every: Count | None = None
    limit: Count = 100
    length: Count = 60

    @property
    def is_on(self) -> bool:
        """Whether there is anything to watch."""
        return bool(self.tasks or self.prompts)

    @property
    def task_folders(self) -> set[str]:
        """The folders of task definitions, which can run Python and so need trust."""
        return {task for task in self.tasks or () if os.path.isdir(task)}
