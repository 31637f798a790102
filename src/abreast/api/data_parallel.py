"""A drop-in for `torch.nn.DataParallel`."""

import copy
import numbers
from typing import Any, Self, SupportsIndex

import torch
from torch import nn

from abreast.api.wrap import OPTIONS, check_keywords, lookup_or_raise, wrap
from abreast.devices import DeviceError, DeviceSpec, check_available, parse_devices
from abreast.errors import NotSplittable, warn

_UNUSED_METHODS = ("scatter", "replicate", "parallel_apply", "gather")
"""The methods of torch's class that a subclass may override, and that this class never calls."""
_OWN = ("module", "device_ids", "output_device", "src_device_obj", "dim")
"""The attributes of the wrapper itself, which are not passed through to the module."""
_TORCH_CLASS = nn.DataParallel  # Kept here, since `abreast run` rebinds `nn.DataParallel`.


class DataParallel(_TORCH_CLASS):
    """Replaces `torch.nn.DataParallel`, and gives on several GPUs what that gives on one.

    It has `.module` and the `module.` keys, loads checkpoints with or without that prefix, and
    passes attribute reads and writes through to the module. `dim` is the dimension that a heavy op
    tries to shard first. The keywords are those of `parallelize`.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: DeviceSpec = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        **options: Any,
    ) -> None:
        nn.Module.__init__(self)
        check_keywords("DataParallel", options, ("device_ids", "output_device", "dim", *OPTIONS))
        if not isinstance(dim, numbers.Integral) or isinstance(dim, bool):
            raise TypeError(f"dim takes the batch's dimension, such as 0, but got {dim!r}.")
        devices = parse_devices(device_ids)
        home = devices[0]
        targets = [home] if output_device is None else parse_devices([output_device])
        if len(targets) > 1:
            raise DeviceError(f"output_device={output_device!r} names several devices. Give one.")
        check_available(targets)
        target = targets[0]
        self._check_overrides(options.get("strict", False))
        wrap(module, devices, dim=dim, output_device=target, **options)
        lookup_or_raise(module).mover.output_device = None if target == home else target
        self.module = module
        self.dim = dim
        self.device_ids = [device.index for device in devices if device.type != "cpu"]
        self.src_device_obj = home
        self.output_device = target if target.type == "cpu" else target.index

    def _check_overrides(self, strict: bool) -> None:
        """Warn, or raise if strict, if a subclass overrides a method that is never called."""
        cls = type(self)
        changed = [
            name
            for name in _UNUSED_METHODS
            if getattr(cls, name) is not getattr(_TORCH_CLASS, name)
        ]
        if changed:
            message = (
                f"{cls.__name__} overrides {', '.join(changed)}, which abreast does not call: it "
                "finds the batch itself and gives what the module gives on one device. Remove the "
                "override if it only spread the batch, or else move its work into forward."
            )
            if strict:
                raise NotSplittable(message)
            warn(message)

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _OWN or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def _is_own(self, name: str) -> bool:
        """Whether an attribute belongs to the wrapper, and not to the module inside."""
        return (
            name in _OWN
            or name in vars(self)
            or hasattr(type(self), name)
            or not hasattr(self, "module")
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # An attribute that a subclass adds stays on the wrapper, as it does under torch's class.
        # Otherwise its key in a checkpoint would change.
        has_own_init = type(self).__init__ is not DataParallel.__init__
        if self._is_own(name) or (has_own_init and not hasattr(self.module, name)):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name) or not hasattr(self.module, name):
            super().__delattr__(name)
        else:
            delattr(self.module, name)

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *rest: Any) -> None:
        """Add the `module.` prefix to a checkpoint that was saved without a wrapper."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        if not any(key.startswith(prefix + "module.") for key in keys):
            for key in keys:
                state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Make a copy of the same class, where `__reduce_ex__` would give torch's class."""
        copied = memo[id(self)] = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle as torch's own class on one device, so that the file loads without abreast.

        A subclass with its own `__init__` or `forward` is pickled as itself.
        """
        cls = type(self)
        if cls.__init__ is not DataParallel.__init__ or cls.forward is not DataParallel.forward:
            return super().__reduce_ex__(protocol)
        state = {**self.__getstate__(), "device_ids": self.device_ids[:1]}
        return object.__new__, (_TORCH_CLASS,), state
