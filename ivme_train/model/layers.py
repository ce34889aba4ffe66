"""Old names, until their callers have moved to transformer.py."""

from ivme_train.model.transformer import rope_stretch as rope_stretch
