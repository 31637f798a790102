"""Puts the model and the arguments of its calls where they have to be."""

import weakref
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from abreast import tree
from abreast.devices.inventory import MASK_VARIABLE, Mask
from abreast.errors import warn
from abreast.runtime.arguments import Given

T = TypeVar("T")


def move_home(model: nn.Module, home: torch.device) -> None:
    """Move a model to home, with the plain tensor attributes that `Module.to` leaves behind."""
    away = {x.device for x in (*model.parameters(), *model.buffers())} - {home}
    if away:
        model.to(home)
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and value.device in away:
                    vars(module)[name] = value.to(home)
    if home.type == "cuda":
        torch.cuda.set_device(home)


class UnlistedGpus:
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
        """Set the devices that tensors may come from, and check where the model has come from."""
        self._devices = devices
        self._expected = {*devices, output_device or devices[0]}
        self.check("the model", model_came_from)

    @property
    def may_warn(self) -> bool:
        """Whether a warning is still possible. If not, a call's arguments need no search."""
        listed = sum(device.type == "cuda" for device in self._expected)
        return not self._warned and listed < torch.cuda.device_count()

    def is_unlisted(self, device: torch.device) -> bool:
        return device.type == "cuda" and device not in self._expected

    def check(self, subject: str, places: Iterable[torch.device]) -> None:
        """Warn about `subject` if one of the places that it comes from is a leftover GPU."""
        found = None if self._warned else next(filter(self.is_unlisted, places), None)
        if found is not None:
            self._warned = True
            warn(
                f"{subject} comes from {found}, which is not among its devices "
                f"({', '.join(map(str, self._devices))}). The model's work is done on those, and a "
                f"result cannot be combined with what stays on {found}, such as labels. "
                f'Put the model and the data on "{self._devices[0]}" instead{self._by_mask(found)}.'
            )

    def _by_mask(self, found: torch.device) -> str:
        """Suggest a CUDA_VISIBLE_DEVICES that makes home GPU 0, so the script needs no edit."""
        indices = [device.index for device in self._devices]
        mask = Mask.current()
        # A mask helps only if the script says GPU 0, and each device is a GPU of its own.
        if found.index or None in indices or len(set(indices)) < len(indices):
            return ""
        if mask and max(indices) >= len(mask.entries):  # The mask was set after CUDA had started.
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
        self.unlisted_gpus = UnlistedGpus()
        self.away = False
        """Whether the user has moved the model to the CPU, and calls it there."""

    def prepare(self, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        """Bring the model back home if the script has moved it, before an outermost call.

        Returns whether the call's arguments may have to move too.
        """
        if torch.cuda.is_initialized() and self.unlisted_gpus.may_warn:
            self.unlisted_gpus.check("an input", (x.device for x in _tensors((args, kwargs))))
        if not self._on_accelerator:
            return torch.cuda.is_initialized()
        model = self._model()
        first = next(model.parameters(), None) if model else None
        self.away = False
        if model and first is not None and first.device != self._home:
            if first.is_cpu and all(tensor.is_cpu for tensor in _tensors((args, kwargs))):
                self.away = True
                return False
            self.unlisted_gpus.check("the model", [first.device])
            # A script that moves the model to another of its GPUs keeps its labels there.
            is_on_own_gpu = not first.is_cpu and not self.unlisted_gpus.is_unlisted(first.device)
            if is_on_own_gpu and self.output_device is None:
                self.output_device = first.device
            move_home(model, self._home)
        return True

    def stays_on_cpu(self, tensors: Sequence[Tensor], may_move: bool) -> list[bool]:
        """Tell for each tensor argument whether it is on the CPU on purpose.

        `may_move` is what `prepare` has returned. It is false in a call that the model makes
        itself, whose tensors are where the model wants them.
        """
        if not (self._on_accelerator and may_move):
            return [self._on_accelerator and x.is_cpu for x in tensors]
        # Scalars work on the CPU, and torch wants the lengths of packed sequences there.
        lengths = self._is_recurrent and not all(x.is_cpu for x in tensors)
        return [
            x.is_cpu and (x.dim() == 0 or (lengths and x.dim() == 1 and x.dtype == torch.int64))
            for x in tensors
        ]

    def bring_home(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Given:
        """Move the arguments of a whole call to home."""
        tensors = _tensors((args, kwargs))
        pairs = zip(tensors, self.stays_on_cpu(tensors, may_move=True), strict=True)
        return _moved((args, kwargs), [x for x, stays in pairs if not stays], self._home)

    def deliver(self, value: T) -> T:
        """Move a call's results from home to the output device, if there is one."""
        if self.output_device is None or self.away:
            return value
        at_home = [x for x in _tensors(value) if x.device == self._home]
        return _moved(value, at_home, self.output_device)


def _tensors(value: object) -> list[Tensor]:
    try:
        return tree.flatten(value).tensors
    except tree.TooDeep:
        return []


def _moved(value: T, tensors: Sequence[Tensor], device: torch.device) -> T:
    """Return `value` with some of its tensors moved to a device.

    A container in which nothing moves stays the same object, since the callee may write to it.
    """
    done = {id(x): x.to(device) for x in tensors if x.device != device}
    return tree.replace(value, lambda leaf: leaf, done=done) if done else value
