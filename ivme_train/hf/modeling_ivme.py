"""Lets transformers run the İvme model, where no stock class expresses its options.

An export writes this file with the model's own source in place of the imports of it.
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
from ivme_train.model.transformer import Transformer


class IvmeConfig(PretrainedConfig):  # type: ignore[misc,valid-type]
    model_type = "ivme"


class TransformersCache(Cache):
    """Keeps each module's past as a layer of transformers' cache, which beam search reorders."""

    def __init__(self, theirs: Any) -> None:
        self._theirs, self._layer, self.length = theirs, 0, theirs.get_seq_length()

    def extend(self, owner: nn.Module, new: Tensor) -> Tensor:
        if self._layer == len(self._theirs.layers):
            self._theirs.layers.append(DynamicLayer())
        whole: Tensor = self._theirs.update(new, new[..., :1], self._layer)[0]
        self._layer += 1
        return whole


class IvmeForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = IvmeConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Transformer(SimpleNamespace(**config.ivme))  # type: ignore[arg-type]
        self.post_init()

    def get_input_embeddings(self) -> Any:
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
        cache = past_key_values if cache is None else cache  # the name depends on the version
        if use_cache and cache is None:
            cache = DynamicCache()
        positions = None
        if attention_mask is not None:  # the text is a sequence that begins after the padding
            positions = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -input_ids.size(1) :]
        past = None if cache is None else TransformersCache(cache)
        logits, loss = self.model.logits(self.model.hidden_states(input_ids, positions, past)), None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss, logits, cache)  # type: ignore[arg-type]
