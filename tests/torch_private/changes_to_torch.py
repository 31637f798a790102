"""A script that prints, as JSON, what abreast replaces in torch, and when."""

import json
import pkgutil
import sys
import warnings
from types import ModuleType

import torch
import torch._dynamo  # Optimizers import it, and it has patches of its own.
from torch import nn

ABSENT = object()


def namespaces():
    """Copy the namespace of each module and class of torch, and each global table of hooks."""
    modules = [x for name, x in [*sys.modules.items()] if name.partition(".")[0] == "torch"]
    owners = {id(x): x for x in (*modules, warnings) if isinstance(x, ModuleType)}
    for module in modules:
        owners |= {id(x): x for x in vars(module).values() if issubclass(type(x), type)}
    return [
        (owner, {k: comparable(k, x) for k, x in vars(owner).items()}) for owner in owners.values()
    ]


def comparable(name, value):
    is_table = str(name).startswith("_global_") and issubclass(type(value), dict)
    return [*value] if is_table else value


def is_code(value):
    return callable(value) or hasattr(type(value), "__get__")


def changes():
    """Find the code that has been replaced, added or removed, and the tables with new hooks."""
    for owner, old in BEFORE:
        now = dict(vars(owner))
        for name in old.keys() | now.keys():
            was, value = old.get(name, ABSENT), now.get(name, ABSENT)
            if was is value:
                continue
            if (hooks := comparable(name, value)) is not value:
                if hooks != was:
                    yield owner, name
            elif is_code(was) or is_code(value):
                yield owner, name


def note(phase):
    listed = {}
    for patch in TORCH_PATCHES + PYTHON_PATCHES:
        for target in patch.targets:
            module, _, path = target.partition(":")
            cls, _, name = path.rpartition(".")
            listed[id(pkgutil.resolve_name(f"{module}:{cls}")), name] = target
    for owner, name in changes():
        target = listed.get((id(owner), name), f"unlisted {owner!r} {name}")
        FOUND.setdefault(phase, set()).add(target)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        model(torch.randn(12, 4)).square().sum().backward()
        optimizer.step()


def network():
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    return nn.Sequential(block, nn.Linear(4, 2))


def watching(usual_exit):
    """Look at torch when a replica on home ends its forward, while its patches are still in."""

    def leave(mode, *error):
        note("inside")
        return usual_exit(mode, *error)

    return leave


if __name__ == "__main__":
    train(network())  # Torch patches some things itself on first use.
    BEFORE, FOUND = namespaces(), {}

    import abreast
    from abreast.sharding.view import View
    from abreast.torch_private.patches import PYTHON_PATCHES, TORCH_PATCHES

    note("imported")
    View.__exit__ = watching(View.__exit__)
    train(abreast.parallelize(network(), "cpu*2", strict=True))
    note("after")
    abreast.shutdown()
    print(json.dumps({phase: sorted(targets) for phase, targets in FOUND.items()}))
