"""Next-token cross-entropy in chunks, so that the full [tokens, V] logits never exist."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.model.dropout import no_noise
from ivme_train.model.layers import RMSNorm
from ivme_train.model.shortlist import Shortlist
from ivme_train.model.transformer import Block, Transformer

PADDING = -1  # a target that is not scored
CPU_CHUNK_TOKENS = 512
GPU_CHUNK_TOKENS = 8192


def chunk_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, d_head: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The summed loss. Given `d_head`, adds the head's gradient to it and returns hidden's too."""
    logits = (hidden @ head.T).float()
    highest = logits.amax(-1, keepdim=True)
    odds = (logits - highest).exp()
    total = odds.sum(-1, keepdim=True)
    chosen = logits.gather(-1, targets.clamp(min=0)[:, None])
    scored = (targets != PADDING)[:, None]
    loss = ((total.log() + highest - chosen) * scored).sum()
    if d_head is None:
        return loss, None
    vocabulary = torch.arange(head.size(0), device=head.device, dtype=torch.int32)
    probability = odds * (scored / total)
    d_logits = torch.where(vocabulary == targets[:, None].int(), probability - 1, probability)
    d_logits = d_logits.to(head.dtype)
    d_head += d_logits.T @ hidden
    return loss, d_logits @ head


def _shortlist_chunk_loss(
    offsets: Tensor, hidden: Tensor, head: Tensor, targets: Tensor, d_head: Tensor
) -> tuple[Tensor, Tensor]:
    """As `chunk_loss`. It is never compiled, because the shortlist's length changes each step."""
    d_logits = torch.addmm(offsets.to(head.dtype), hidden, head.T).softmax(-1)
    scored, targets = (targets != PADDING)[:, None], targets.clamp(min=0)[:, None]
    chosen = d_logits.gather(-1, targets)
    d_logits.scatter_(-1, targets, chosen - 1)
    d_head += d_logits.T @ (hidden * scored)
    return -(chosen.float().clamp(min=1e-37).log() * scored).sum(), d_logits @ head * scored


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, run_chunk: Any, training: bool
    ) -> Tensor:
        size = CPU_CHUNK_TOKENS if hidden.is_cpu else GPU_CHUNK_TOKENS
        d_head = torch.zeros_like(head) if training else None
        head = head.detach().to(hidden.dtype)
        chunks = zip(hidden.detach().split(size), targets.split(size), strict=True)
        losses, d_hidden = zip(*(run_chunk(h, head, t, d_head) for h, t in chunks), strict=True)
        if training:
            ctx.save_for_backward(torch.cat(d_hidden), d_head)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * d_loss, d_head * d_loss, None, None, None


def _final_norm(norm: RMSNorm, x: Tensor, dtype: torch.dtype) -> Tensor:
    return norm.forward(x).to(dtype).flatten(0, 1)


@contextmanager
def _compiler_settings() -> Iterator[None]:
    with (
        # Frozen groups and a short last pass each need variants of the block.
        torch._dynamo.config.patch(recompile_limit=64),
        # Without this, blocked attention is traced again at every start.
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
    ):
        yield


class NextTokenLoss:
    """The loss in nats, summed over tokens.

    One block is compiled rather than the whole model: like layers share it, so compiling is quick.
    Shapes are static, so that the kernels never depend on what ran earlier in the process.
    """

    def __init__(self, dtype: torch.dtype, compiled: bool, threads: int = 1) -> None:
        def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
            if not compiled:
                return function
            # Naming the threads keeps the disk cache from serving kernels made for another count.
            options: dict[str, Any] = {"cpp.threads": threads}
            return torch.compile(function, dynamic=False, fullgraph=True, options=options)

        self.dtype, self.compiled = dtype, compiled
        self.warm_modes: set[bool] = set()  # values of `training` that need no more compiling
        self._block = kernel(Block.forward)
        self._norm = kernel(_final_norm)
        self._chunk = kernel(chunk_loss)

    def __call__(
        self,
        model: Transformer,
        inputs: Tensor,
        targets: Tensor,
        training: bool = True,
        shortlist: Shortlist | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        head, targets, chunk = model.head, targets.flatten().clone(), self._chunk
        if shortlist:
            head = F.embedding(shortlist.ids, head)
            targets = torch.where(targets == PADDING, PADDING, shortlist.places[targets])
            chunk = functools.partial(_shortlist_chunk_loss, shortlist.offsets)
        with _compiler_settings() if self.compiled else nullcontext():
            x = model.residual(inputs, self.dtype, self._block, noise=noise)
            hidden = self._norm(model.norm, x, self.dtype)
            loss: Tensor = _ChunkedCrossEntropy.apply(hidden, head, targets, chunk, training)
        return loss

    def score(self, model: Transformer, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss without gradients. It reuses training's compiled block, to compile no other."""
        noise = no_noise(model.config, inputs) if self.compiled and model.config.dropout else None
        with torch.set_grad_enabled(self.compiled):
            return self(model, inputs, targets, training=False, noise=noise).detach()
