"""Converts the state of a user's optimizer to JSON and a list of tensors, and back.

torch.save would need less code, but it writes a pickle, and opening a run must execute nothing.
torch.load's restricted mode refuses the deques, arrays and generators that optimizers keep.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}


class Packer:
    """Replaces each tensor in nested state with its index in `tensors`."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self.tensors: list[Tensor] = []

    def pack(self, value: Any) -> Any:
        """Return a plain value as it is, and any other as a list that begins with its kind."""
        if id(value) in self._indices:
            return ["parameter", self._indices[id(value)]]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.tensors.append(
                value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            )
            return ["tensor", len(self.tensors) - 1, value.is_cpu]
        if isinstance(value, np.ndarray | np.generic):
            return ["numpy", self.pack(torch.from_numpy(np.array(value)))]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Generator):
            return ["generator", self.pack(value.get_state()), value.device.type]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, collections.deque):
            return ["deque", self.pack(list(value)), value.maxlen]
        if type(value) in (dict, collections.OrderedDict):
            return ["dict", self.pack(list(value.items()))]
        if type(value) in CONTAINERS.values():
            return [type(value).__name__, *map(self.pack, value)]
        raise TypeError(f"it holds a {type(value).__name__}")

    def unpack(self, packed: Any) -> Any:
        """Return the value that `pack` was given."""
        match packed:
            case ["parameter", index]:
                return self._parameters[index]
            case ["tensor", index, on_cpu]:
                return self.tensors[index].to(
                    "cpu" if on_cpu else self._parameters[0].device, copy=True
                )
            case ["numpy", tensor]:
                return self.unpack(tensor).numpy()[()]
            case ["generator", state, device]:
                return torch.Generator(device).set_state(self.unpack(state))
            case ["dtype", name]:
                return {n: t for n, t in vars(torch).items() if isinstance(t, torch.dtype)}[name]
            case ["deque", items, most]:
                return collections.deque(self.unpack(items), most)
            case ["dict", items]:
                return dict(self.unpack(items))
            case [kind, *items]:
                return CONTAINERS[kind](map(self.unpack, items))
        return packed
