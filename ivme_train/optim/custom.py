"""The user's own optimizers: stepping them, saving their state, and checking that they resume."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ivme_train import targets
from ivme_train.errors import InputError
from ivme_train.optim.groups import Group
from ivme_train.optim.state_json import Packer
from ivme_train.runtime.seeding import seeded

OUTLINE = "outline"  # the entry that holds, as JSON, all that is not a tensor
TRIAL_STEPS, TRIAL_SIZE = 3, 8


class CustomOptimizer:
    def __init__(self, name: str, call: dict[str, Any], groups: list[Group], seed: int) -> None:
        self.name, self._key, self._seed = name, f"optim.custom.{name}", seed
        self.groups = groups
        self._parameters = [p for group in groups for p in group.parameters.values()]
        make = targets.imported(target := call["_target_"], self._key)
        wrong_kind = InputError(f"{self._key}._target_={target} is not a torch.optim.Optimizer.")
        if targets.is_built_in(target) and not (
            isinstance(make, type) and issubclass(make, Optimizer)
        ):
            raise wrong_kind
        arguments = {key: value for key, value in call.items() if key != "_target_"}
        try:
            self._optimizer = make([group.param_group() for group in groups], **arguments)
        except Exception as error:
            raise InputError(f"{self._key}: {target} refuses its arguments: {error}") from error
        if not isinstance(self._optimizer, Optimizer):
            raise wrong_kind
        if callable(train := getattr(self._optimizer, "train", None)):
            train()  # which schedule-free optimizers need

    def step(self, rates: dict[str, float], step: int) -> None:
        """Random numbers follow from the step, so they agree on all ranks and after a resume."""
        for group, theirs in zip(self.groups, self._optimizer.param_groups, strict=False):
            theirs["lr"] = rates[group.name]
        with seeded(self._parameters[0].device, self._seed, step):
            self._optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        packer, optimizer = Packer(self._parameters), self._optimizer
        outline = {"dict": packer.pack(optimizer.state_dict())}
        for name, value in vars(optimizer).items():
            is_shared = value is optimizer.state or value is optimizer.param_groups
            if not (is_shared or name == "defaults" or name.startswith("_optimizer_")):
                with contextlib.suppress(TypeError):  # check_resumes shows whether it mattered
                    outline[f".{name}"] = packer.pack(value)
        text = torch.frombuffer(bytearray(json.dumps(outline).encode()), dtype=torch.uint8)
        entries = {str(i): tensor for i, tensor in enumerate(packer.tensors)} | {OUTLINE: text}
        return {f"{self._key}/{entry}": tensor for entry, tensor in entries.items()}

    def load_tensors(self, saved: dict[str, Tensor]) -> None:
        if (text := saved.get(f"{self._key}/{OUTLINE}")) is None:
            return
        packer, optimizer = Packer(self._parameters), self._optimizer
        while (key := f"{self._key}/{len(packer.tensors)}") in saved:
            packer.tensors.append(saved[key])
        outline = json.loads(text.numpy().tobytes())
        optimizer.load_state_dict(packer.unpack(outline["dict"]))
        # load_state_dict casts each tensor to its parameter's type, and garbles text.
        for index, state in packer.unpack(outline.pop("dict")).get("state", {}).items():
            optimizer.state[self._parameters[index] if isinstance(index, int) else index] = state
        for name, value in outline.items():
            if not (name.startswith(".__") or callable(getattr(optimizer, name[1:], None))):
                setattr(optimizer, name[1:], packer.unpack(value))


def check_resumes(name: str, call: dict[str, Any], groups: list[Group]) -> None:
    """Steps, saves and resumes the optimizer on miniature weights, before any real work."""
    generator, rates = (
        torch.Generator().manual_seed(0),
        {group.name: call["lr"] for group in groups},
    )

    def drawn(like: Tensor) -> Tensor:
        return torch.randn([min(size, TRIAL_SIZE) for size in like.shape], generator=generator)

    def miniature() -> tuple[CustomOptimizer, list[nn.Parameter]]:
        small = [
            Group(g.name, g.rule, {n: nn.Parameter(drawn(p)) for n, p in g.parameters.items()})
            for g in groups
        ]
        return CustomOptimizer(name, call, small, 0), [
            p for g in small for p in g.parameters.values()
        ]

    def go_on(optimizer: CustomOptimizer, weights: list[nn.Parameter], first: int) -> None:
        generator.manual_seed(first)
        for step in range(first, first + TRIAL_STEPS):
            for weight in weights:
                weight.grad = drawn(weight)
            try:
                optimizer.step(rates, step)
            except Exception as error:
                raise InputError(f"optim.custom.{name} fails to step: {error}") from error

    (unbroken, weights), (resumed, copies) = miniature(), miniature()
    go_on(unbroken, weights, 1)
    try:
        resumed.load_tensors(unbroken.tensors())
        for copy, weight in zip(copies, weights, strict=True):
            copy.data.copy_(weight.data)
        go_on(unbroken, weights, 1 + TRIAL_STEPS)
        go_on(resumed, copies, 1 + TRIAL_STEPS)
        if not all(
            a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(weights, copies, strict=True)
        ):
            raise TypeError("a resumed one takes other steps")
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(
            f"The state of optim.custom.{name} cannot be saved: {error}. Keep it in self.state, as "
            "tensors, numbers, text, lists and dicts, and draw random numbers from torch."
        ) from error
