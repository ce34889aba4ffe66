"""Old names, until their callers have moved to ivme_train/targets.py."""

from ivme_train.targets import allow as allow
