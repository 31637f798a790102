"""The state outside a model that a call depends on: torch's switches, the process, generators."""

import contextlib
import functools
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


class Modes(NamedTuple):
    """Torch's switches, as they were for one call."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None
    """On the home device, which for each replica means its own."""
    host_autocast: torch.dtype | None
    default_dtype: torch.dtype
    default_device: torch.device | None
    backends: tuple[Any, ...]

    @classmethod
    def here(cls, home: torch.device) -> "Modes":
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            autocast_dtype(home.type),
            autocast_dtype("cpu"),
            torch.get_default_dtype(),
            torch_private.default_device(),
            tuple([read() for read, _ in torch_private.BACKEND_FLAGS]),
        )

    @contextlib.contextmanager
    def entered(
        self, home: torch.device, device: torch.device, *, for_good: bool = False
    ) -> Iterator[None]:
        """`for_good` leaves the switches that are global to the process as they are set here."""
        before = Modes.here(device)
        if before == self:
            with torch.set_grad_enabled(self.grad):  # The model's code may leave it otherwise.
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
        """Undo the switches that the model's code has flipped for good."""
        torch.set_grad_enabled(self.grad)
        for kind, dtype in {"cpu": self.host_autocast, home.type: self.autocast}.items():
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(kind, dtype)
        self.set_globals()

    def set_globals(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        for (read, write), value in zip(torch_private.BACKEND_FLAGS, self.backends, strict=True):
            if read() != value:
                write(value)


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


_ENVIRONMENT_AT_IMPORT = dict(os.environb)
_PATH_AT_IMPORT = list(sys.path)
_PER_PROCESS = (b"CUDA_", b"NCCL_", b"TORCH_NCCL_")


class Surroundings(NamedTuple):
    """What the controller's process has changed about itself."""

    path: tuple[str, ...]
    directory: str | None
    environment: tuple[tuple[bytes, bytes], ...]

    @classmethod
    def here(cls) -> "Surroundings":
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        return cls(tuple(sys.path), directory, tuple(_changed_environment().items()))

    def adopt(self) -> None:
        global _adopted
        if self == _adopted:
            return
        # Another host may have its packages elsewhere.
        sys.path[:] = dict.fromkeys((*self.path, *_PATH_AT_IMPORT))
        if self.directory:
            with contextlib.suppress(OSError):  # Another host may not have it.
                os.chdir(self.directory)
        for name in dict(_adopted.environment if _adopted else ()).keys() - dict(self.environment):
            os.environb.pop(name, None)
        os.environb.update(self.environment)
        _adopted = self


_adopted: Surroundings | None = None
_changed: dict[bytes, bytes] = {}
_last_seen: dict[bytes, bytes] = {}


def _changed_environment() -> dict[bytes, bytes]:
    global _changed, _last_seen
    now = getattr(os.environb, "_data", None) or dict(os.environb)  # 100 times faster to compare.
    if now != _last_seen:
        _last_seen = dict(now)
        _changed = {
            name: value
            for name, value in now.items()
            if (_ENVIRONMENT_AT_IMPORT.get(name) != value or name in _changed)
            and not name.startswith(_PER_PROCESS)
        }
    return _changed


_unpickled = functools.lru_cache(maxsize=2)(pickle.loads)
_last_pickled: dict[str, tuple[object, bytes]] = {}


def _pickled(name: str, mark: object, state: Callable[[], object]) -> bytes:
    """A generator's state, which is pickled anew only when its `mark` has changed."""
    last = _last_pickled.get(name)
    if last is None or last[0] != mark:
        last = _last_pickled[name] = mark, pickle.dumps(state())
    return last[1]


def _python_state() -> bytes:
    state = random.getstate()
    return _pickled("python", state, lambda: state)


def _numpy_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":  # Others have arrays that `!=` cannot compare.
        return pickle.dumps(state)
    key, position = state["state"]["key"], state["state"]["pos"]
    mark = key.tobytes(), position, state["has_gauss"], state["gauss"]

    def with_a_list() -> object:  # That is faster to send and set than an array.
        return state | {"state": {"key": key.tolist(), "pos": position}}

    return _pickled("numpy", mark, with_a_list)


GENERATORS = frozenset({"host", "device", "python", "numpy"})
"""The names of the generators, which are fields of `Generators`."""


class _ThisThread(threading.local):
    spared: frozenset[str] = frozenset()
    """The generators that `Generators.restore` leaves alone."""
    restored: "Generators | None" = None
    """The states that were restored last. On a worker, those that its last pass started from."""


_this_thread = _ThisThread()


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
        """The names of the generators that are in another state in `other`."""
        return frozenset(name for name in GENERATORS if self._state(name) != other._state(name))

    def _state(self, name: str) -> object:
        state = getattr(self, name)  # Equal values may have different pickles.
        return repr(pickle.loads(state)) if name in ("python", "numpy") else state

    def restore(self, device: torch.device) -> None:
        spared, _this_thread.restored = _this_thread.spared, self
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
        before = Generators.here(device)
        try:
            yield before
        finally:
            before.restore(device)

    @staticmethod
    @contextlib.contextmanager
    def sparing(names: frozenset[str]) -> Iterator[None]:
        """In the block, `restore` leaves these generators as they are."""
        before, _this_thread.spared = _this_thread.spared, names
        try:
            yield
        finally:
            _this_thread.spared = before


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
