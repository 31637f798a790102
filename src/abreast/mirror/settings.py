"""The state outside a model that a call depends on: torch's switches, the process, generators."""

import contextlib
import functools
import operator
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast import torch_private
from abreast.sharding import masks
from abreast.sharding.draws import generator_of, state_of

_FLAG_GETTERS = [getter for getter, _ in torch_private.BACKEND_FLAGS]


class Modes(NamedTuple):
    """Torch's switches, as they were for one call."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None
    """The autocast dtype on home's device, or None. Each replica applies it to its own device."""
    host_autocast: torch.dtype | None
    default_dtype: torch.dtype
    default_device: torch.device | None
    backends: tuple[object, ...]
    """The values of `torch_private.BACKEND_FLAGS`, such as whether TF32 is allowed."""

    @classmethod
    def here(cls, home: torch.device) -> "Modes":
        """Read the switches of this thread and process."""
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            autocast_dtype(home.type),
            autocast_dtype("cpu"),
            torch.get_default_dtype(),
            torch_private.default_device(),
            tuple(map(operator.call, _FLAG_GETTERS)),
        )

    @contextlib.contextmanager
    def entered(
        self, home: torch.device, device: torch.device, *, for_good: bool = False
    ) -> Iterator[None]:
        """Set these switches for the length of a block, on the replica that has `device`.

        Args:
            for_good: Leave the switches that are global to the process set after the block.
        """
        before = Modes.here(device)
        if before == self:
            with torch.set_grad_enabled(self.grad):  # The model's code may not restore grad mode.
                yield
            return
        with contextlib.ExitStack() as stack:
            if (self.default_dtype, self.backends) != (before.default_dtype, before.backends):
                self.set_globals()
            if not for_good:
                stack.callback(before.set_globals)
            if self.inference != before.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in {"cpu": self.host_autocast, device.type: self.autocast}.items():
                if dtype != autocast_dtype(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if self.default_device not in (None, before.default_device):
                stack.enter_context(device if self.default_device == home else self.default_device)
            yield

    def restore(self, home: torch.device) -> None:
        """Set these switches again, after the model's code has flipped some and left them so."""
        torch.set_grad_enabled(self.grad)
        for kind, dtype in {"cpu": self.host_autocast, home.type: self.autocast}.items():
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(kind, dtype)
        self.set_globals()

    def set_globals(self) -> None:
        """Set the switches that are global to the process."""
        torch.set_default_dtype(self.default_dtype)
        for (read, write), value in zip(torch_private.BACKEND_FLAGS, self.backends, strict=True):
            if read() != value:
                write(value)


def autocast_dtype(kind: str) -> torch.dtype | None:
    """Return the dtype of autocast on a type of device, or None if it is off."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


_ENVIRONMENT_AT_IMPORT = dict(os.environb)
_PATH_AT_IMPORT = list(sys.path)
_PER_PROCESS = (b"CUDA_", b"NCCL_", b"TORCH_NCCL_")


class ProcessEnvironment(NamedTuple):
    """The controller's import path, working directory and changed environment variables."""

    path: tuple[str, ...]
    directory: str | None
    variables: tuple[tuple[bytes, bytes], ...]

    @classmethod
    def here(cls) -> "ProcessEnvironment":
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        return cls(tuple(sys.path), directory, tuple(_changed_environment().items()))

    def adopt(self) -> None:
        """Give this worker's process this path, directory and these variables."""
        global _adopted
        if self == _adopted:
            return
        # Another host may have its packages elsewhere.
        sys.path[:] = dict.fromkeys((*self.path, *_PATH_AT_IMPORT))
        if self.directory:
            with contextlib.suppress(OSError):  # Another host may lack the directory.
                os.chdir(self.directory)
        if _adopted:
            for name in dict(_adopted.variables).keys() - dict(self.variables):
                os.environb.pop(name, None)
        os.environb.update(self.variables)
        _adopted = self


_adopted: ProcessEnvironment | None = None
_changed_variables: dict[bytes, bytes] = {}
_last_seen: dict[bytes, bytes] = {}


def _changed_environment() -> dict[bytes, bytes]:
    """Return the variables that the script has set since the import, except per-process ones.

    A variable that was set back stays listed, since workers still have its changed value.
    """
    global _changed_variables, _last_seen
    # This runs in each call, and the raw dict compares a hundred times faster.
    now = getattr(os.environb, "_data", None) or dict(os.environb)
    if now != _last_seen:
        _last_seen = dict(now)
        _changed_variables = {
            name: value
            for name, value in now.items()
            if (_ENVIRONMENT_AT_IMPORT.get(name) != value or name in _changed_variables)
            and not name.startswith(_PER_PROCESS)
        }
    return _changed_variables


_unpickled = functools.lru_cache(maxsize=2)(pickle.loads)
_last_pickled: dict[str, tuple[object, bytes]] = {}


def _pickled(name: str, mark: object, state: Callable[[], object]) -> bytes:
    """Pickle a generator's state, or reuse the last pickle if its `mark` is unchanged."""
    last = _last_pickled.get(name)
    if last is None or last[0] != mark:
        last = _last_pickled[name] = mark, pickle.dumps(state())
    return last[1]


def _python_state() -> bytes:
    state = random.getstate()
    return _pickled("python", state, lambda: state)


def _numpy_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":  # Other states have arrays that `!=` cannot compare.
        return pickle.dumps(state)
    key, position = state["state"]["key"], state["state"]["pos"]
    mark = key.tobytes(), position, state["has_gauss"], state["gauss"]

    def with_a_list() -> object:  # A list is faster to send and set than an array.
        return state | {"state": {"key": key.tolist(), "pos": position}}

    return _pickled("numpy", mark, with_a_list)


GENERATORS = frozenset({"host", "device", "python", "numpy"})
"""The names of the generators, which are fields of `Generators`."""


class _GeneratorsOfThread(threading.local):
    spared: frozenset[str] = frozenset()
    """The generators that `Generators.restore` leaves alone."""
    restored: "Generators | None" = None
    """The states that were restored last. On a worker, those that its last pass started from."""


_this_thread = _GeneratorsOfThread()


class Generators(NamedTuple):
    """The state of every generator that a forward draws from without being handed one."""

    host: bytes
    device: bytes | None
    python: bytes
    numpy: bytes
    masks: bytes
    """The name of the `Masks` that dropout uses."""

    @classmethod
    def here(cls, device: torch.device) -> "Generators":
        """Read the generators' states in this process."""
        return cls(
            state_of(torch.default_generator),
            state_of(generator_of(device)) if device.type == "cuda" else None,
            _python_state(),
            _numpy_state(),
            masks.this_thread.masks.name.encode(),
        )

    @staticmethod
    def last_restored() -> "Generators | None":
        return _this_thread.restored

    def differences(self, other: "Generators") -> frozenset[str]:
        """Name the generators that are in another state in `other`."""
        return frozenset(name for name in GENERATORS if self._state(name) != other._state(name))

    def _state(self, name: str) -> object:
        state = getattr(self, name)  # Equal values may have different pickles.
        return repr(pickle.loads(state)) if name in ("python", "numpy") else state

    def restore(self, device: torch.device) -> None:
        """Set the generators to these states, except those that this thread is `sparing`."""
        spared = _this_thread.spared
        _this_thread.restored = self
        masks.this_thread.masks = masks.Masks[self.masks.decode()]
        if "host" not in spared:
            torch.default_generator.set_state(_as_tensor(self.host))
        if "device" not in spared and self.device and device.type == "cuda":
            generator_of(device).set_state(_as_tensor(self.device))
        if "python" not in spared:
            random.setstate(_unpickled(self.python))
        if "numpy" not in spared:
            np.random.set_state(_unpickled(self.numpy))

    @staticmethod
    @contextlib.contextmanager
    def preserved(device: torch.device) -> Iterator["Generators"]:
        """Undo the draws that a block makes."""
        before = Generators.here(device)
        try:
            yield before
        finally:
            before.restore(device)

    @staticmethod
    @contextlib.contextmanager
    def sparing(names: frozenset[str]) -> Iterator[None]:
        """Have `restore` leave these generators alone, for the length of a block."""
        before, _this_thread.spared = _this_thread.spared, names
        try:
            yield
        finally:
            _this_thread.spared = before


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
