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

OUTLINE = "outline"  # The saved entry that holds, as JSON, everything that is not a tensor.
TRIAL_STEPS = 3
TRIAL_SIZE = 8  # The longest side of a weight in the trial.


class CustomOptimizer:
    """Builds the optimizer that an entry of optim.custom names, for the groups that use it."""

    def __init__(self, name: str, call: dict[str, Any], groups: list[Group], seed: int) -> None:
        self.groups = groups
        self.parameters = [p for group in groups for p in group.parameters.values()]
        self._key = f"optim.custom.{name}"
        self._seed = seed

        target = call["_target_"]
        make = targets.imported(target, self._key)
        not_an_optimizer = f"{self._key}._target_={target} is not a torch.optim.Optimizer."
        is_optimizer_class = isinstance(make, type) and issubclass(make, Optimizer)
        if targets.is_built_in(target) and not is_optimizer_class:
            raise InputError(not_an_optimizer)  # Nobody has trusted it, so it is not even called.
        arguments = {key: value for key, value in call.items() if key != "_target_"}
        try:
            optimizer = make([group.param_group() for group in groups], **arguments)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f"{self._key}: {target} refuses its arguments: {error}") from error
        if not isinstance(optimizer, Optimizer):
            raise InputError(not_an_optimizer)
        self.optimizer = optimizer

        # Schedule-free optimizers refuse to step until they are put in training mode.
        train = getattr(optimizer, "train", None)
        if callable(train):
            train()

    def step(self, rates: dict[str, float], step: int) -> None:
        """Take one step, with each group at its rate.

        torch's random numbers follow from the step, so they agree on all ranks and after a resume.
        """
        for group, param_group in zip(self.groups, self.optimizer.param_groups, strict=False):
            param_group["lr"] = rates[group.name]
        with seeded(self.parameters[0].device, self._seed, step):
            self.optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimizer's state dict and its plain attributes, all as tensors."""
        packer, optimizer = Packer(self.parameters), self.optimizer
        outline = {"dict": packer.pack(optimizer.state_dict())}
        for name, value in vars(optimizer).items():
            is_in_state_dict = value is optimizer.state or value is optimizer.param_groups
            is_torchs_own = name == "defaults" or name.startswith("_optimizer_")
            if not (is_in_state_dict or is_torchs_own):
                # If an attribute that cannot be saved matters, check_resumes finds that out.
                with contextlib.suppress(TypeError):
                    outline[f".{name}"] = packer.pack(value)
        tensors = {f"{self._key}/{index}": tensor for index, tensor in enumerate(packer.tensors)}
        text = bytearray(json.dumps(outline).encode())
        return tensors | {f"{self._key}/{OUTLINE}": torch.frombuffer(text, dtype=torch.uint8)}

    def load_tensors(self, saved: dict[str, Tensor]) -> None:
        """Restore what `tensors` returned, if `saved` holds that."""
        text = saved.get(f"{self._key}/{OUTLINE}")
        if text is None:
            return
        packer, optimizer = Packer(self.parameters), self.optimizer
        count = sum(key.startswith(f"{self._key}/") for key in saved) - 1
        packer.tensors = [saved[f"{self._key}/{index}"] for index in range(count)]
        outline = json.loads(text.numpy().tobytes())
        packed_state = outline.pop("dict")
        optimizer.load_state_dict(packer.unpack(packed_state))
        # load_state_dict casts each tensor to its parameter's type and garbles text, so each
        # parameter's state is put in place once more, exactly as it was saved.
        for index, state in packer.unpack(packed_state).get("state", {}).items():
            optimizer.state[self.parameters[index] if isinstance(index, int) else index] = state
        for key, value in outline.items():
            name = key.removeprefix(".")
            is_method = callable(getattr(optimizer, name, None))
            if not (is_method or name.startswith("__")):
                setattr(optimizer, name, packer.unpack(value))


def check_resumes(name: str, call: dict[str, Any], groups: list[Group]) -> None:
    """Refuse an optimizer that would not resume exactly, by trying that on miniature weights."""
    generator = torch.Generator().manual_seed(0)
    rates = {group.name: call["lr"] for group in groups}

    def new_optimizer() -> CustomOptimizer:
        return CustomOptimizer(name, call, miniature(groups, generator), seed=0)

    def take_steps(optimizer: CustomOptimizer, first: int) -> None:
        generator.manual_seed(first)
        for step in range(first, first + TRIAL_STEPS):
            for weight in optimizer.parameters:
                weight.grad = small_noise(weight, generator)
            try:
                optimizer.step(rates, step)
            except Exception as error:  # The user's code can raise anything.
                raise InputError(f"optim.custom.{name} fails to step: {error}") from error

    unbroken, resumed = new_optimizer(), new_optimizer()
    pairs = list(zip(unbroken.parameters, resumed.parameters, strict=True))
    take_steps(unbroken, first=1)
    try:
        resumed.load_tensors(unbroken.tensors())
        for weight, copy in pairs:
            copy.data.copy_(weight.data)
        take_steps(unbroken, first=1 + TRIAL_STEPS)
        take_steps(resumed, first=1 + TRIAL_STEPS)
        if not all(weight.nan_to_num().equal(copy.nan_to_num()) for weight, copy in pairs):
            raise TypeError("a resumed one takes other steps")
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(
            f"The state of optim.custom.{name} cannot be saved: {error}. Keep it in self.state, as "
            "tensors, numbers, text, lists and dicts, and draw random numbers from torch."
        ) from error


def miniature(groups: list[Group], generator: torch.Generator) -> list[Group]:
    """Return the groups with small, random weights in place of their own."""
    small_groups = []
    for group in groups:
        weights = {n: nn.Parameter(small_noise(p, generator)) for n, p in group.parameters.items()}
        small_groups.append(Group(group.name, group.rule, weights))
    return small_groups


def small_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return random values in the shape of `like`, with each side cut to TRIAL_SIZE."""
    return torch.randn([min(size, TRIAL_SIZE) for size in like.shape], generator=generator)
