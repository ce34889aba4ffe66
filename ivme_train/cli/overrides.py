"""Old names, until their callers have moved to composing/."""

from ivme_train.composing.overrides import *  # noqa: F403
