"""Puts the model and the arguments of its calls where they have to be."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abreast import tree


def move_home(model: nn.Module, home: torch.device) -> None:
    """`Module.to`, and also for tensors kept as plain attributes, which it leaves behind."""
    away = {x.device for x in (*model.parameters(), *model.buffers())} - {home}
    if away:
        model.to(home)
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and value.device in away:
                    vars(module)[name] = value.to(home)
    if home.type == "cuda":
        torch.cuda.set_device(home)


class Placement:
    def __init__(self, model: nn.Module, home: torch.device) -> None:
        self._model, self._home = weakref.ref(model), home
        self._on_accelerator = home.type != "cpu"
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self.output_device: torch.device | None = None
        self.away = False
        """The user has moved the model to the CPU, and calls it there."""

    def prepare(self, args: Any, kwargs: Any) -> bool:
        """Before an outermost call. Returns whether its arguments may have to move."""
        if not self._on_accelerator:
            return torch.cuda.is_initialized()
        model = self._model()
        first = next(model.parameters(), None) if model else None
        self.away = False
        if model and first is not None and first.device != self._home:
            if first.is_cpu and all(tensor.is_cpu for tensor in _tensors((args, kwargs))):
                self.away = True
                return False
            if not first.is_cpu:  # A script that says `.to("cuda:0")` keeps its labels there.
                self.output_device = self.output_device or first.device
            move_home(model, self._home)
        return True

    def stays(self, arguments: Any, moves: bool) -> Callable[[Tensor], bool]:
        """Which arguments are on the CPU on purpose."""
        if not self._on_accelerator:
            return lambda tensor: False
        if not moves:
            return lambda tensor: tensor.is_cpu
        # Torch wants the lengths of packed sequences there.
        lengths = self._is_recurrent and not all(x.is_cpu for x in tree.tensors(arguments))
        return lambda x: (
            x.is_cpu and (x.dim() == 0 or (lengths and x.dim() == 1 and x.dtype == torch.int64))
        )

    def bring_home(self, args: Any, kwargs: Any) -> Any:
        try:
            stays = self.stays(tree.parse((args, kwargs)), moves=True)
        except tree.TooDeep:
            return args, kwargs
        return [_moved(x, self._home, stays) for x in args], {
            name: _moved(x, self._home, stays) for name, x in kwargs.items()
        }

    def deliver(self, value: Any) -> Any:
        if self.output_device is None or self.away:
            return value
        return _moved(value, self.output_device, lambda tensor: tensor.device != self._home)


def _tensors(value: Any) -> list[Tensor]:
    try:
        return tree.tensors(tree.parse(value))
    except tree.TooDeep:
        return []


def _moved(value: Any, device: torch.device, stays: Callable[[Tensor], bool]) -> Any:
    """The value itself unless something in it has to move: a callee may write to its container."""
    if all(tensor.device == device or stays(tensor) for tensor in _tensors(value)):
        return value
    return tree.build(
        tree.map_tensors(tree.parse(value), lambda x: x if stays(x) else x.to(device))
    )
