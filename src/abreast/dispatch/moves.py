"""Puts the model and the arguments of its calls where they have to be."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast import tree
from abreast.devices.inventory import MASK_VARIABLE, Mask
from abreast.errors import warn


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


class LeftoverGpus:
    """Warns once when the model or an input comes from a GPU that is not among its devices.

    That is the sign of a `.to("cuda:0")` left in a script that now picks other cards. Its labels
    are usually there too, and torch's error for that names neither the cause nor the fix.
    """

    def __init__(self) -> None:
        self._devices: Sequence[torch.device] = ()
        self._expected: set[torch.device] = set()
        self._warned = False

    def watch(
        self,
        devices: Sequence[torch.device],
        output_device: torch.device | None,
        model_came_from: Iterable[torch.device],
    ) -> None:
        self._devices, self._expected = devices, {*devices, output_device or devices[0]}
        self.check("the model", model_came_from)

    @property
    def may_warn(self) -> bool:
        """False spares a call the search of its arguments."""
        listed = sum(device.type == "cuda" for device in self._expected)
        return not self._warned and listed < torch.cuda.device_count()

    def is_leftover(self, device: torch.device) -> bool:
        return device.type == "cuda" and device not in self._expected

    def check(self, subject: str, places: Iterable[torch.device]) -> None:
        found = None if self._warned else next(filter(self.is_leftover, places), None)
        if found is not None:
            self._warned = True
            warn(
                f"{subject} comes from {found}, which is not among its devices "
                f"({', '.join(map(str, self._devices))}). The model's work is done on those, and a "
                f"result cannot be combined with what stays on {found}, such as labels. "
                f'Put the model and the data on "{self._devices[0]}" instead{self._by_mask(found)}.'
            )

    def _by_mask(self, found: torch.device) -> str:
        """The fix that needs no edit of the `.to`: a mask under which GPU 0 is home."""
        indices, mask = [device.index for device in self._devices], Mask.current()
        if found.index or None in indices or len(set(indices)) < len(indices):
            return ""
        if mask and max(indices) >= len(mask.entries):  # It was set after CUDA had started.
            return ""
        cards = ",".join(mask.entries[index] if mask else str(index) for index in indices)
        return f", or leave the devices out and start the script with {MASK_VARIABLE}={cards}"


class Mover:
    """Brings a model and its arguments home, and its results to the output device."""

    def __init__(self, model: nn.Module, home: torch.device) -> None:
        self._model, self._home = weakref.ref(model), home
        self._on_accelerator = home.type != "cpu"
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self.output_device: torch.device | None = None
        self.leftovers = LeftoverGpus()
        self.away = False
        """The user has moved the model to the CPU, and calls it there."""

    def prepare(self, args: Any, kwargs: Any) -> bool:
        """Before an outermost call. Returns whether its arguments may have to move."""
        if torch.cuda.is_initialized() and self.leftovers.may_warn:
            self.leftovers.check("an input", (x.device for x in _tensors((args, kwargs))))
        if not self._on_accelerator:
            return torch.cuda.is_initialized()
        model = self._model()
        first = next(model.parameters(), None) if model else None
        self.away = False
        if model and first is not None and first.device != self._home:
            if first.is_cpu and all(tensor.is_cpu for tensor in _tensors((args, kwargs))):
                self.away = True
                return False
            self.leftovers.check("the model", [first.device])
            # A script that moves the model to another of its GPUs keeps its labels there.
            if not first.is_cpu and not self.leftovers.is_leftover(first.device):
                self.output_device = self.output_device or first.device
            move_home(model, self._home)
        return True

    def staying(self, tensors: Sequence[Tensor], moves: bool) -> list[bool]:
        """Which arguments are on the CPU on purpose."""
        if not (self._on_accelerator and moves):
            return [self._on_accelerator and x.is_cpu for x in tensors]
        # Torch wants the lengths of packed sequences there.
        lengths = self._is_recurrent and not all(x.is_cpu for x in tensors)
        return [
            x.is_cpu and (x.dim() == 0 or (lengths and x.dim() == 1 and x.dtype == torch.int64))
            for x in tensors
        ]

    def bring_home(self, args: Any, kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        pairs = zip(tensors, self.staying(tensors, moves=True), strict=True)
        return _moved((args, kwargs), [x for x, stays in pairs if not stays], self._home)

    def deliver(self, value: Any) -> Any:
        if self.output_device is None or self.away:
            return value
        at_home = [x for x in _tensors(value) if x.device == self._home]
        return _moved(value, at_home, self.output_device)


def _tensors(value: object) -> list[Tensor]:
    try:
        return tree.flatten(value).tensors
    except tree.TooDeep:
        return []


def _moved(value: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """A container in which nothing has to move stays the same object: a callee may write to it."""
    done = {id(x): x.to(device) for x in tensors if x.device != device}
    return tree.replace(value, lambda leaf: leaf, done=done) if done else value
