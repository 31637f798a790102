"""Finds the models of a script that wraps none, and parallelizes each as it is first called.

A model is found by its call and not where it is made, so a copy, a loaded pickle and a model that a
library rebuilds are all found, and a model that is never called costs nothing. No tensor is moved:
the script goes on to put its labels where it has put the model.
"""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from abreast import torch_private
from abreast.api import (
    Parallel,
    lookup,
    lookup_or_raise,
    on_parallelize,
    parallelize,
    parallelized_models,
    release,
)
from abreast.api.wrap import unwrapped
from abreast.cli.model_choice import first_heavy_weight, is_heavy, is_loss, model_of_call
from abreast.devices import parse_devices, parse_shares
from abreast.devices.inventory import MASK_VARIABLE
from abreast.devices.spec import devices_from_environment
from abreast.dispatch import plain_calls
from abreast.errors import script_line

SHORT_LIFE_SECONDS = 30.0
"""A model that is freed sooner than this after it was shared counts as short-lived. Its first split
call takes seconds, which a copy that is made for one step never pays back."""
SHORT_LIVES_ALLOWED = 2
"""After this many short-lived models, the next one like them is shared only if it lives longer."""

Devices = tuple[torch.device, ...]


class _Description(NamedTuple):
    """How messages name a model. Copies that are called from one line have equal descriptions."""

    name: str
    parameters: int
    where: str

    @classmethod
    def of(cls, model: nn.Module) -> "_Description":
        count = sum(x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))
        return cls(type(unwrapped(model)).__name__, count, script_line())

    def __str__(self) -> str:
        return f"{self.name} ({self.parameters:,} parameters, {self.where})"


class _Pause(NamedTuple):
    """A period in which the finder ignores a module's calls. By default it never ends."""

    device: torch.device | None = None
    """The pause ends when the module leaves this device. With None, a move does not end it."""
    until: float = math.inf

    def still_applies(self, device: torch.device) -> bool:
        return self.device in (None, device) and time.monotonic() < self.until


class ModelFinder:
    """Shares each model that a script calls, and says so once.

    Args:
        shares: The value of `--shares`.
        may_reorder: Whether any of the devices may become home. Under torchrun only the first may.
    """

    def __init__(self, shares: str | None, may_reorder: bool) -> None:
        self._shares = shares
        self._may_reorder = may_reorder
        self._devices: Devices = ()
        """The first parallelized model's devices. Later models use them, to share its workers."""
        self._found: weakref.WeakSet[Parallel] = weakref.WeakSet()
        """The models that were parallelized here, and not by the script or a Trainer."""
        self._pauses: weakref.WeakKeyDictionary[nn.Module, _Pause] = weakref.WeakKeyDictionary()
        self._short_lives: Counter[_Description] = Counter()
        self._said: set[str] = set()
        self._on_cpu: _Description | None = None
        """The first model that was not shared because it was on the CPU."""
        self._lock = threading.RLock()

    def start(self) -> None:
        """Watch the calls of all modules, for the rest of the process."""
        on_parallelize(self._note_parallelized)
        plain_calls.watch(self._consider)
        if devices_from_environment():
            home = parse_devices()[0]
            if home.type == "cuda" and home.index != 0:
                torch_private.when_cuda_starts(lambda: _make_current(home))

    def say_if_nothing_was_shared(self, program: str) -> None:
        """At the end of the script, say why no model was parallelized, unless that is known."""
        if self._devices or self._said:
            return
        if self._on_cpu:
            self._say(
                f"{self._on_cpu} was not shared, because it ran on the CPU. Move it to a GPU, or "
                "pass --devices 'cpu*2' to share it among CPU replicas."
            )
        else:
            self._say(
                f"nothing was shared, because {program} called no nn.Module with a weight matrix "
                "in its own process. Call the model as model(x), and not as model.forward(x)."
            )

    def _consider(self, module: nn.Module, caller: FrameType) -> None:
        """Parallelize the model that a module's call belongs to, if that should be shared."""
        weight = first_heavy_weight(module)
        if weight is None or is_loss(module):
            return
        with self._lock:
            if dist.is_available() and dist.is_initialized():
                self._give_way_to_ddp()
                return
            if self._is_paused(module, weight.device):
                return
            if not self._may_be_model(module):
                self._pause([module], _Pause())
                return
            model = model_of_call(module, caller, self._may_be_model)
            if model is None:
                return
            if self._is_paused(model, weight.device):
                self._pause([module], self._pauses[model])
            else:
                self._decide(model, weight.device)

    def _decide(self, model: nn.Module, device: torch.device) -> None:
        """Share a model now, or else note when to look at it again."""
        is_first_look = model not in self._pauses
        if is_first_look and None not in _owners_of_heavy_layers(model):
            # Its parts are shared already. It may be a slice such as `layers[:3]`, which is made
            # anew in each step, so it is worth an audit only if it is called again.
            self._pause([model], _Pause(until=0))
            return
        described = _Description.of(model)
        devices = self._devices_for(device)
        if reason := _why_not_shared(model, device, devices):
            is_in_one_place = _places(model) == {device}
            # A model on the CPU may still be moved, so it is only mentioned when the script ends.
            if is_in_one_place and device.type == "cpu" and device not in devices:
                self._on_cpu = self._on_cpu or described
            else:
                self._say(f"{described} is not shared, because {reason}")
            self._pause(model.modules(), _Pause(device if is_in_one_place else None))
        elif is_first_look and self._may_be_short_lived(described):
            self._say(
                f"{described} is made anew again and again, so each is shared only after "
                f"{SHORT_LIFE_SECONDS:g} s. Keep one model, and load new weights into it."
            )
            self._pause(model.modules(), _Pause(until=time.monotonic() + SHORT_LIFE_SECONDS))
        else:
            self._share(model, devices)
            finalizer = weakref.finalize(model, self._note_freed, described, time.monotonic())
            finalizer.atexit = False

    def _share(self, model: nn.Module, devices: Devices) -> None:
        for part in _parallelized_parts(model):  # These were called before the model itself.
            release(part)
        # `parallelize` makes home the current GPU, which would redirect the script's `.cuda()`.
        is_on_gpu = devices[0].type == "cuda"
        with torch.cuda.device(devices[0]) if is_on_gpu else contextlib.nullcontext():
            parallelize(model, devices, shares=self._shares_for(devices))
        self._found.add(lookup_or_raise(model))

    def _note_parallelized(self, model: nn.Module) -> None:
        """Say that a model is shared, whoever has parallelized it."""
        parallel = lookup_or_raise(model)
        devices = parallel.choices.devices
        self._devices = self._devices or devices
        self._pause(model.modules(), _Pause())  # If the script releases it, it stays plain.
        if parallel.pool is not None:
            self._say(f"sharing {_Description.of(model)} among {', '.join(map(str, devices))}.")

    def _give_way_to_ddp(self) -> None:
        """Stop for good, and make the models that were found so far plain again."""
        plain_calls.unwatch(self._consider)
        for model in parallelized_models():
            if lookup(model) in self._found:
                release(model)
        self._say(
            "the script has set up torch.distributed, so its models are left alone. To have them "
            "shared instead, run it as it runs on one device."
        )

    # Which modules

    def _may_be_model(self, module: nn.Module) -> bool:
        """Whether a module may be shared as a whole, without undoing the script's own choices."""
        owners = [*_owners_of_heavy_layers(module), *map(lookup, _parallelized_parts(module))]
        return all(owner is None or owner in self._found for owner in owners)

    def _is_paused(self, module: nn.Module, device: torch.device) -> bool:
        pause = self._pauses.get(module)
        return pause is not None and pause.still_applies(device)

    def _pause(self, modules: Iterable[nn.Module], pause: _Pause) -> None:
        self._pauses.update(dict.fromkeys(modules, pause))

    def _may_be_short_lived(self, described: _Description) -> bool:
        # With fixed shares, all that can be split is split, and nothing depends on the clock.
        return self._shares is None and self._short_lives[described] >= SHORT_LIVES_ALLOWED

    def _note_freed(self, described: _Description, shared_at: float) -> None:
        if time.monotonic() - shared_at < SHORT_LIFE_SECONDS:
            self._short_lives[described] += 1

    # Which devices

    def _devices_for(self, device: torch.device) -> Devices:
        """Return the devices for a model that lies on `device`, with that one first if possible."""
        is_named = bool(devices_from_environment())
        # Counting the GPUs for a model on the CPU could start CUDA before the script sets its mask.
        if not is_named and (self._devices or device.type != "cuda"):
            return self._devices
        devices = parse_devices()
        if Counter(devices) == Counter(self._devices):
            return self._devices
        if self._may_reorder and device.type == "cuda" and device in devices:
            devices.insert(0, devices.pop(devices.index(device)))
        return tuple(devices)

    def _shares_for(self, devices: Devices) -> list[float] | None:
        """Return `--shares` in the order of `devices`, in which home may have moved up."""
        shares = list(parse_shares(self._shares, len(devices)) or ())
        if shares and Counter(listed := parse_devices()) == Counter(devices):
            shares.insert(0, shares.pop(listed.index(devices[0])))
        return shares or None

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            print(f"abreast: {text}", file=sys.stderr, flush=True)


def _make_current(home: torch.device) -> None:
    """Have the script's `.cuda()` and `"cuda"` mean home, unless its own mask hides that GPU."""
    if home.index < torch.cuda.device_count():
        torch.cuda.set_device(home)


def _parallelized_parts(module: nn.Module) -> set[nn.Module]:
    return {*module.modules()}.intersection(parallelized_models())


def _owners_of_heavy_layers(module: nn.Module) -> list[Parallel | None]:
    """List the parallelized model that each layer with a heavy weight is a part of, or None."""
    layers = (x for x in module.modules() if any(map(is_heavy, x.parameters(recurse=False))))
    return [*map(lookup, layers)]


def _places(model: nn.Module) -> set[torch.device]:
    return {weight.device for weight in (*model.parameters(), *model.buffers())}


def _why_not_shared(model: nn.Module, device: torch.device, devices: Devices) -> str | None:
    """Give the reason, with its fix, why a model cannot be shared where it lies."""
    if len(places := _places(model)) > 1:
        return f"it is spread over {' and '.join(sorted(map(str, places)))}. Put it on one device."
    if isinstance(unwrapped(model), torch.jit.ScriptModule):
        return "TorchScript hides its calls. Use the module that it was made from."
    if not devices:
        return f"it is on {device}. Put it on a GPU."
    if device != devices[0]:
        is_unlisted_gpu = device.type == devices[0].type == "cuda" and device not in devices
        by_mask = f", or choose the GPUs with {MASK_VARIABLE}" if is_unlisted_gpu else ""
        return f"it is on {device}, and not on {devices[0]}. Put it there{by_mask}."
    if len(devices) == 1:
        return f"{device} is the only device. `abreast doctor` lists the GPUs."
    return None
