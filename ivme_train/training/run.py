"""Moved to trainer.py."""

from ivme_train.training.trainer import Controls, State, train

__all__ = ["Controls", "State", "train"]
