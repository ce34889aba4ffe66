"""An İvme model for transformers. It needs nothing but torch and transformers.

An export copies this file when the model has options that no stock class expresses.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast


class IvmeConfig(PretrainedConfig):  # type: ignore[misc,valid-type]
    model_type = "ivme"


class Context:
    """What the layers of one call share: padding, positions, and the cache's slots in turn."""

    def __init__(self, config: Any, ids: Tensor, mask: Tensor | None, cache: Any) -> None:
        time = ids.size(1)
        total = time + (0 if cache is None else cache.get_seq_length())
        real = ids.new_ones(len(ids), total).bool() if mask is None else mask.bool()
        self.cache, self.slot, self.real = cache, 0, real[:, -time:, None]
        keys = torch.arange(total, device=ids.device)
        queries = keys[-time:, None]
        self.visible = ((keys <= queries) & (real[:, None] | (keys == queries)))[:, None]
        pairs = torch.arange(0, config.head_dim, 2, device=ids.device) / config.head_dim
        rates = 1 / config.rope_base**pairs
        if stretch := getattr(config, "rope_stretch", None):
            turns = rates * stretch["original_max_position_embeddings"] / (2 * torch.pi)
            low, high = stretch["low_freq_factor"], stretch["high_freq_factor"]
            rates = (rates / stretch["factor"]).lerp(
                rates, ((turns - low) / (high - low)).clamp(0, 1)
            )
        self.angles = (real.cumsum(1)[:, None, -time:, None] - 1) * rates

    def with_past(self, keys: Tensor, values: Tensor) -> Any:
        if self.cache is None:
            return keys, values
        if self.slot == len(self.cache.layers):
            self.cache.layers.append(DynamicLayer())
        self.slot += 1
        return self.cache.update(keys, values, self.slot - 1)

    def shifts(self, x: Tensor, count: int) -> list[Tensor]:
        """x [B, T, C] at each of its last `count` positions, oldest first. Padding reads as 0."""
        time, x = x.size(1), (x * self.real)[:, None]
        past = F.pad(self.with_past(x, x[..., :1])[0][:, 0], (0, 0, count - 1, 0))
        return [past[:, -(time + back) :][:, :time] for back in reversed(range(count))]

    def rotate(self, x: Tensor) -> Tensor:
        (first, second), cos, sin = x.chunk(2, dim=-1), self.angles.cos(), self.angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Taps(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, 1, width))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return (torch.stack(context.shifts(x, len(self.weight))) * self.weight[:, None]).sum(0)


class MixingNorm(nn.RMSNorm):
    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.rms_norm_eps)
        self.taps = Taps(config.mixing, config.hidden_size) if config.mixing else None

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        x = super().forward(x)
        return x + self.taps(x, context) if self.taps else x


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.size, self.xsa = config.hidden_size, config.head_dim, config.xsa
        inner = config.num_attention_heads * self.size
        self.q, self.out = linear(width, inner), linear(inner, width)
        self.k, self.v = (linear(width, config.num_key_value_heads * self.size) for _ in "kv")
        norm = nn.RMSNorm if config.qk_norm else nn.Identity
        self.q_norm, self.k_norm = (norm(self.size, config.rms_norm_eps) for _ in "qk")

    def forward(self, x: Tensor, context: Context) -> Any:
        q, k, v = (
            f(x).unflatten(2, (-1, self.size)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = context.rotate(self.q_norm(q)), context.rotate(self.k_norm(k))
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in context.with_past(k, v))
        y = F.scaled_dot_product_attention(q, k, v, context.visible)
        if self.xsa:
            own = F.normalize(v[:, :, -x.size(1) :], dim=-1)
            y = y - (y * own).sum(-1, keepdim=True) * own
        return self.out(y.transpose(1, 2).flatten(2))


class GatedConvolution(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.in_gate, self.out_gate, self.value, self.out = (linear(width, width) for _ in range(4))
        self.taps = Taps(3, width)

    def forward(self, x: Tensor, context: Context) -> Any:
        return self.out(self.out_gate(x) * self.taps(self.in_gate(x) * self.value(x), context))


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate = linear(width, hidden) if config.activation == "swiglu" else None
        self.up, self.down = linear(width, hidden), linear(hidden, width)

    def forward(self, x: Tensor, _: Context) -> Any:
        up = self.up(x)
        return self.down(F.silu(self.gate(x)) * up if self.gate else F.relu(up).square())


class Block(nn.Module):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__()
        mixers = {"a": {"attn": Attention}, "c": {"conv": GatedConvolution}, "m": {}}
        self.parts: dict[str, Any] = {**mixers[kind], "mlp": MLP}  # type: ignore[dict-item]
        for name, part in self.parts.items():
            self.add_module(f"{name}_norm", MixingNorm(config))
            self.add_module(name, part(config))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name in self.parts:
            x = x + getattr(self, name)(getattr(self, f"{name}_norm")(x, context), context)
        return x


class IvmeForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = IvmeConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, rows = config.hidden_size, (config.ngrams - 1) * config.ngram_rows
        self.embed = nn.Embedding(config.vocab_size, width)
        self.ngrams = nn.Embedding(rows, width) if rows else None
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.layer_kinds)
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else linear(width, config.vocab_size)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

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
        cache = DynamicCache() if use_cache and cache is None else cache
        context, x = Context(self.config, input_ids, attention_mask, cache), self.embed(input_ids)
        *earlier, code = context.shifts(input_ids[..., None] + 1, self.config.ngrams)
        for table, ids in enumerate(reversed(earlier)):
            code, rows = (code * 1_000_003 + ids) % (2**31 - 1), self.config.ngram_rows
            row = code[..., 0] * 48_271 % (2**31 - 1) % rows + table * rows
            x = x + self.ngrams(row)  # type: ignore[misc]
        for block in self.blocks:
            x = block(x, context)
        logits, loss = F.linear(self.norm(x), (self.lm_head or self.embed).weight), None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss, logits, cache)  # type: ignore[arg-type]
