"""Triton's kernels travel without what they have compiled. Each worker compiles its own."""

import collections
import sys
import threading
from typing import Any

from abreast.mirror.origins import module_of

_BASES = {"JITCallable", "KernelInterface"}
_FILLED_BY_RUNNING = ("cache", "used_global_vals", "restore_copies")
_SET_BY_RUNNING = ("hash", "nargs", "kernel", "best_config", "configs_timings")
_OF_ITS_PROCESS = ("__globals__", "_hash_lock", "device_caches")


def is_kernel(value: object) -> bool:
    """Whether this is a function under `triton.jit`, `triton.autotune` or `triton.heuristics`."""
    return "triton" in sys.modules and any(
        base.__name__ in _BASES and base.__module__.startswith("triton.")
        for base in type(value).__mro__
    )


def reduce(kernel: Any) -> tuple[object, ...]:
    """Reduce a kernel for pickling: by name if a worker can import it, and else by its source."""
    function = kernel
    while is_kernel(function):
        function = function.fn
    module = module_of(function.__globals__)
    if module is not None and vars(module).get(function.__name__) is kernel:
        return getattr, (module, function.__name__)
    attributes = dict(vars(kernel))
    for name in attributes.keys() & {*_SET_BY_RUNNING, *_OF_ITS_PROCESS}:
        attributes[name] = None
    for name in attributes.keys() & {*_FILLED_BY_RUNNING}:
        attributes[name] = {}
    return object.__new__, (type(kernel),), attributes, None, None, _fill


def _fill(kernel: Any, attributes: dict[str, object]) -> None:
    """Set a kernel's attributes on a worker, and renew those that belong to a process."""
    vars(kernel).update(attributes)
    if "__globals__" in attributes:
        kernel.__globals__ = kernel.fn.__globals__
    if "_hash_lock" in attributes:
        kernel._hash_lock = threading.RLock()
    if "device_caches" in attributes:
        kernel.device_caches = collections.defaultdict(kernel.create_binder)
