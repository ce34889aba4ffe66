"""Lets transformers run an İvme model whose options no stock class expresses.

An export writes this file with the model's own source above it, in place of the imports.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from ivme_train.model.cache import Cache


class IvmeConfig(PretrainedConfig):  # type: ignore[misc,valid-type]
    """Holds the model's own settings as `ivme`, and the name of its class as `ivme_class`."""

    model_type = "ivme"


class TransformersCache(Cache):
    """Keeps each module's past as a layer of transformers' cache, which beam search reorders."""

    def __init__(self, cache: Any) -> None:
        self.length = cache.get_seq_length()
        self._cache = cache
        self._layer = 0

    def extend(self, owner: nn.Module, new: Tensor) -> Tensor:
        """Append to the next layer. Modules call this in the same order in every forward pass."""
        if self._layer == len(self._cache.layers):
            self._cache.layers.append(DynamicLayer())
        # A layer stores keys and values. We have one tensor, so the values are a placeholder.
        whole: Tensor = self._cache.update(new, new[..., :1], self._layer)[0]
        self._layer += 1
        return whole


class IvmeForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """The İvme transformer behind the interface of a causal language model."""

    config_class = IvmeConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        settings = SimpleNamespace(**config.ivme)
        model_class = globals()[config.ivme_class]
        self.model = model_class(settings, **settings.arguments)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        """Return the embedding layer."""
        return self.model.embed

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        **_: Any,
    ) -> Any:
        if cache is None:  # The argument's name depends on the version of transformers.
            cache = past_key_values
        if use_cache and cache is None:
            cache = DynamicCache()
        positions = None
        if attention_mask is not None:  # The text is a sequence that begins after the padding.
            positions = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -input_ids.size(1) :]
        past = None if cache is None else TransformersCache(cache)
        logits = self.model.logits(self.model.hidden_states(input_ids, positions, past))
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss, logits, cache)  # type: ignore[arg-type]
