"""`parallelize`, and the two ways to undo it: `release` for a model, `shutdown` for the workers."""

import difflib
import inspect
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Never, TypeVar

import numpy as np
import torch
from torch import nn

from abreast import pool, torch_private
from abreast.devices import DeviceSpec, check_available, parse_devices, parse_shares
from abreast.dispatch import intercept
from abreast.dispatch.moves import move_home
from abreast.dispatch.parallel import Choices, Parallel, parallel_of
from abreast.errors import warn
from abreast.optim import hooks
from abreast.runtime.controller.outputs import deferred
from abreast.runtime.controller.plan import Options
from abreast.runtime.turns import exclusive

M = TypeVar("M", bound=nn.Module)
OPTIONS = ("shares", "methods", "strict", "exact_random", "sync_batchnorm", "shard_optimizer")
"""The keywords that `parallelize` and `DataParallel` have in common."""

_models: weakref.WeakKeyDictionary[nn.Module, Parallel] = weakref.WeakKeyDictionary()
_observers: list[Callable[[nn.Module], None]] = []
_release_observers: list[Callable[[nn.Module], None]] = []


def parallelize(
    model: M,
    devices: DeviceSpec = None,
    *,
    shares: Sequence[float] | None = None,
    methods: Iterable[str] = (),
    strict: bool = False,
    exact_random: bool = False,
    sync_batchnorm: bool = True,
    shard_optimizer: bool = False,
    **unknown: Never,
) -> M:
    """Share the batch of every call of `model` among devices, with one device's numbers.

    The model is changed in place and returned: same object, class, parameters and `state_dict`.

    Args:
        devices: Such as `[5, 7]`, `"0-3"` or `"cpu*4"`; see `parse_devices`. The first is home,
            where the weights, the gradients and the results are. By default `ABREAST_DEVICES`, or
            every visible GPU, or one CPU.
        shares: A fixed ratio of rows, such as `[4, 3]`. By default shares follow measured speed,
            and a call stays whole where splitting does not pay.
        methods: Names of more methods whose calls are split, as those of `forward` are.
        strict: Raise `NotSplittable` instead of warning and splitting its submodules' calls.
        exact_random: Make every random draw the one that one device makes, dropout included.
        sync_batchnorm: If false, BatchNorm keeps the statistics of each replica's own rows.
        shard_optimizer: Spread the gradients and the optimizer's state over the devices, as ZeRO
            does. That saves memory, but a worker's death then loses the optimizer's state.
    """
    check_keywords("parallelize", unknown, ("devices", *OPTIONS))
    return wrap(
        model,
        devices,
        shares=shares,
        methods=methods,
        strict=strict,
        exact_random=exact_random,
        sync_batchnorm=sync_batchnorm,
        shard_optimizer=shard_optimizer,
    )


def wrap(
    model: M,
    devices: DeviceSpec,
    *,
    shares: Sequence[float] | None = None,
    methods: Iterable[str] = (),
    strict: bool = False,
    exact_random: bool = False,
    sync_batchnorm: bool = True,
    shard_optimizer: bool = False,
    dim: int = 0,
    output_device: torch.device | None = None,
) -> M:
    """Do the work of `parallelize`, with the two further options that `DataParallel` has."""
    if not isinstance(model, nn.Module):
        hint = "Create the model first" if isinstance(model, type) else "Pass the model itself"
        raise TypeError(f"parallelize needs a torch.nn.Module, but got {model!r}. {hint}.")
    strict = _flag("strict", strict)
    exact_random = _flag("exact_random", exact_random)
    sync_batchnorm = _flag("sync_batchnorm", sync_batchnorm)
    shard_optimizer = _flag("shard_optimizer", shard_optimizer)
    inner = unwrapped(model)
    chosen = tuple(parse_devices(devices))
    options = Options(
        shares=parse_shares(shares, len(chosen)),
        strict=strict,
        exact_random=exact_random,
        sync_batchnorm=sync_batchnorm,
        dim=dim,
        shard_optimizer=shard_optimizer,
    )
    choices = Choices(chosen, options, _method_names(inner, methods))
    check_available(chosen)
    workers = _pool_for(inner, chosen)

    name = type(inner).__name__
    parallel = _models.get(inner)
    # Note where the script had put the model. If it is parallelized already, we chose that device.
    came_from = [] if parallel else [weight.device for weight in inner.parameters()]
    move_home(inner, chosen[0])
    if parallel is None or parallel.choices != choices or parallel.pool is not workers:
        release(model)
        parallel = _models[inner] = Parallel(inner, choices, workers)
        for observer in _observers:
            observer(inner)
    # Warn if the script still puts the model or its inputs on a GPU that is not in the list.
    parallel.mover.unlisted_gpus.watch(chosen, output_device, came_from)
    # Calls are intercepted on a single GPU too, since their arguments may have to be moved there.
    if workers is not None or chosen[0].type != "cpu":
        intercept.install(inner, parallel, name)
        intercept.bypass_wrappers(model)
        for method in choices.methods:
            intercept.install_method(inner, parallel, name, method)
    intercept.install_no_sync(inner)
    if workers is not None:
        hooks.watch_optimizers()
    return model


def _pool_for(model: nn.Module, devices: tuple[torch.device, ...]) -> pool.Pool | None:
    """Return the pool of workers for these devices, or None if the model runs on home alone."""
    if len(devices) == 1:
        return None
    if sys.platform != "linux":
        reason = "workers need Linux"
    elif not torch_private.CAN_INTERCEPT_CALLS:
        reason = f"torch {torch.__version__} lacks torch.nn.Module.{torch_private.CALL}"
    elif isinstance(model, torch.jit.ScriptModule):
        reason = "TorchScript hides a model's calls"
    else:
        return pool.pool_for(devices)
    warn(f"{reason}, so this model runs on {devices[0]} alone.")
    return None


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers from `torch.compile` and `DataParallel`."""
    if isinstance(model, nn.DataParallel):
        return unwrapped(model.module)
    inner = torch_private.compiled_original(model)
    return model if inner is None else unwrapped(inner)


def _flag(name: str, value: object) -> bool:
    """Check a boolean option. 0 and 1 pass, but no string does: "false" would count as true."""
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} takes True or False, but got {value!r}. Write {name}=True or False.")


def check_keywords(caller: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Raise `TypeError`, with the likely intention, for a keyword that is not `known`."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(known)}."
            raise TypeError(f"{caller} has no keyword {name!r}. {hint}")


def _method_names(model: nn.Module, methods: Iterable[str]) -> tuple[str, ...]:
    """Check the `methods` option, and return its names without `forward` and repetitions."""
    if isinstance(methods, str):
        raise TypeError(f"methods takes a list of names. Write methods=[{methods!r}].")
    if not isinstance(methods, Iterable):
        raise TypeError(
            f"methods takes a list of names, but got {methods!r}. "
            "Write it like methods=['encode'], or leave it out."
        )
    cls = type(model)
    own = [
        name
        for name in dir(cls)
        if inspect.isfunction(inspect.getattr_static(cls, name)) and not hasattr(nn.Module, name)
    ]
    names = [name for name in methods if name != "forward"]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"methods takes names, but got {name!r}. Write it like methods=['encode']."
            )
        if name not in own or inspect.isgeneratorfunction(getattr(cls, name)):
            hint = _hint_for_method(model, name, own)
            raise ValueError(
                f"{name!r} is not a method of {cls.__name__} that can be split. {hint}"
            )
    return tuple(dict.fromkeys(names))


def _hint_for_method(model: nn.Module, name: str, own_methods: list[str]) -> str:
    """Suggest what to write in place of a name that the `methods` option cannot take."""
    if isinstance(getattr(model, name, None), nn.Module):
        return "It is a submodule, and those are split without being named."
    similar = difflib.get_close_matches(name, set(own_methods) - {name}, 3)
    if examples := similar or own_methods[:8]:
        return f"Use one such as {', '.join(map(repr, examples))}."
    return "Leave methods out."


def release(model: M) -> M:
    """Make a parallelized model a plain one again, and free its replicas."""
    inner = unwrapped(model)
    if inner in _models:
        for observer in _release_observers:
            observer(inner)
    if parallel := _models.pop(inner, None):
        parallel.released = True
        parallel.drop_weight_references()
        hooks.release(inner)
    intercept.uninstall(model)
    return model


def shutdown() -> None:
    """End all workers. Models stay parallelized: a later call starts the workers again."""
    with exclusive():
        deferred.rescue_all()  # Some outputs of earlier calls may still lie on the workers.
        hooks.rescue_all()
        pool.shutdown()


def lookup(model: nn.Module) -> Parallel | None:
    """Return the state of the parallelized model that `model` is, wraps or belongs to."""
    inner = unwrapped(model)
    return _models.get(inner) or parallel_of(inner)


def lookup_or_raise(model: object) -> Parallel:
    """Like `lookup`, but raise `ValueError` for anything that is not a parallelized model."""
    parallel = lookup(model) if isinstance(model, nn.Module) else None
    if parallel is None:
        raise ValueError(
            f"This {type(model).__name__} is not parallelized. Pass the model that "
            "abreast.parallelize() returned: a copy or a loaded pickle of it is a plain model."
        )
    return parallel


def parallelized_models() -> list[nn.Module]:
    """List the models that are parallelized and still alive, without their wrappers."""
    return list(_models)


def on_parallelize(observer: Callable[[nn.Module], None]) -> None:
    """Have `observer` called with each model that is parallelized from now on."""
    _observers.append(observer)


def on_release(observer: Callable[[nn.Module], None]) -> None:
    """Have `observer` called with each model just before it is released."""
    _release_observers.append(observer)
