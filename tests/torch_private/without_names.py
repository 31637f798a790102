"""A script that trains with some of torch's private names hidden from abreast.

Its argument is a JSON list of cases, each a list of dotted paths. It imports torch once, forks for
each case, and prints a line of JSON for each. Torch itself still finds the names, since it needs
most of them. So does a worker, which is a new process.
"""

import builtins
import contextlib
import copy
import faulthandler
import gc
import importlib
import inspect
import json
import os
import sys
import traceback
import warnings
from types import ModuleType

import torch
from torch import nn

ABSENT = object()


def asked_by_abreast():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("abreast.")


class Hidden:
    """A descriptor that behaves as the attribute did, except that abreast does not find it."""

    def __init__(self, name, original):
        self.name, self.original = name, original

    def __get__(self, instance, owner):
        if asked_by_abreast():
            raise AttributeError(self.name, name=self.name, obj=instance or owner)
        if instance is not None and self.name in getattr(instance, "__dict__", ()):
            return vars(instance)[self.name]
        if self.original is ABSENT:
            raise AttributeError(self.name)
        if hasattr(type(self.original), "__get__"):
            return self.original.__get__(instance, owner)
        return self.original

    def __set__(self, instance, value):
        if hasattr(type(self.original), "__set__"):
            self.original.__set__(instance, value)
        else:
            vars(instance)[self.name] = value


def hide(path):
    *steps, name = path.split(".")[1:]
    owner = torch
    for step in steps:
        owner = getattr(owner, step.removesuffix("()"))
    if path == "torch.nn.Module._call_impl":  # Torch would go on calling our entry of that name.
        nn.Module.__call__ = nn.Module._call_impl
        del nn.Module._call_impl
    elif isinstance(owner, ModuleType):
        owner.__class__ = type("module", (type(owner),), {name: Hidden(name, ABSENT)})
    else:
        cls = owner if isinstance(owner, type) else type(owner)
        try:
            setattr(cls, name, Hidden(name, inspect.getattr_static(cls, name, ABSENT)))
        except TypeError:  # A class that is written in C cannot be changed.
            hide_from_getattr(owner, name)


def hide_from_getattr(owner, name):
    usual = builtins.getattr

    def lookup(given, wanted, *default):
        if given is owner and wanted == name and asked_by_abreast():
            raise AttributeError(name)
        return usual(given, wanted, *default)

    builtins.getattr = lookup


def train(model):
    numbers = []
    for step in range(2):
        batch = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
        (loss := model(batch).square().sum()).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
                numbers += [loss.detach(), weight.clone()]
        model.zero_grad()
    return numbers


def run(paths):
    uses_dynamo = any(path.startswith(("torch._dynamo", "torch._TorchCompile")) for path in paths)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()
    torch.set_default_dtype(torch.float64)
    expected = train(copy.deepcopy(model))
    if uses_dynamo:
        model = torch.compile(model, backend="eager")
    for path in paths:
        hide(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import abreast
        from abreast.pool import pool_for

        try:
            torch.testing.assert_close(train(abreast.parallelize(model, "cpu*2")), expected)
            pool = pool_for(tuple(abreast.parse_devices("cpu*2")))
            result = {"split": pool.forward_attempts > 0, "has_worker": pool.worker_set is not None}
        finally:
            abreast.shutdown()
    ours = [str(each.message) for each in caught if "abreast" in str(each.message)]
    return {**result, "warnings": ours}


def main():
    for name in ("cloudpickle", "numpy", "torch.utils.checkpoint", "torch._functorch.pyfunctorch"):
        importlib.import_module(name)
    torch.set_num_threads(1)
    gc.freeze()
    for paths in json.loads(sys.argv[1]):
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                result = run(paths)
            except BaseException:
                result = {"error": traceback.format_exc()}
            with contextlib.suppress(BaseException):
                print(json.dumps(result), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"wait status {status}"}), flush=True)


if __name__ == "__main__":
    main()
