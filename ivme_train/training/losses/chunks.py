"""Moved to cross_entropy.py."""

from ivme_train.training.losses.cross_entropy import CPU_CHUNK_TOKENS, chunk_tokens

__all__ = ["CPU_CHUNK_TOKENS", "chunk_tokens"]
