"""Decides which job trains which steps, as a pure function of the jobs' schedules.

Jobs of one family are the same run until their rates part, so their paths form a tree. Each
stretch of the tree is trained by one job, which leaves a checkpoint wherever another branches off.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ivme_train.optim.schedule import Schedule


@dataclass
class Assignment:
    """One job's part of the tree: whom it branches from, and where others branch from it."""

    job: int
    parent: Assignment | None = None
    start: int = 0  # the steps that it takes from its parent
    branch_points: set[int] = field(default_factory=set)

    @property
    def ancestors(self) -> list[Assignment]:
        """The job's parent, that one's parent, and so on."""
        line = []
        parent = self.parent
        while parent:
            line.append(parent)
            parent = parent.parent
        return line

    def trainer_of(self, step: int) -> Assignment:
        """Return the job that computes this step of this job's path."""
        return next(job for job in [self, *self.ancestors] if job.start < step)


def plan(jobs: Sequence[tuple[Hashable, Schedule]]) -> list[list[Assignment]]:
    """Return waves of jobs, in which a job needs only earlier waves.

    Each job is given as its family and its schedule.
    """
    families = defaultdict(list)
    for index, (family, _) in enumerate(jobs):
        families[family].append(index)
    waves = defaultdict(list)
    order = functools.cmp_to_key(_trunk_first)
    for members in families.values():
        previous = None
        for index in sorted(members, key=lambda index: order(jobs[index][1])):
            assignment = Assignment(index)
            schedule = jobs[index][1]
            # In this order, no earlier job shares more with a job than the one just before it.
            shared = int(schedule.shared_steps(jobs[previous.job][1])) if previous else 0
            if previous and shared:
                assignment.parent, assignment.start = previous.trainer_of(shared), shared
                for step in {shared, int(min(shared, schedule.decay_start))} - {0}:
                    previous.trainer_of(step).branch_points.add(step)
            waves[len(assignment.ancestors)].append(assignment)
            previous = assignment
    return [waves[depth] for depth in sorted(waves)]


def _trunk_first(one: Schedule, other: Schedule) -> int:
    """Order two schedules: the higher rate first, and a schedule before any that continues it."""
    step = int(one.shared_steps(other))
    if step == min(one.end, other.end):
        return int(one.end - other.end)
    first, second = (
        (s.multiplier(step), s.mixture_at(step) == s.mixture, s.mixture_at(step))
        for s in (one, other)
    )
    return -1 if first > second else 1
