"""Checks that the listed devices exist, and explains the usual causes if one does not."""

from collections.abc import Iterable, Sequence

import torch

from abreast.devices.inventory import MASK_VARIABLE, Mask, gpu_count, has_cuda_build
from abreast.devices.spec import DeviceError

_USE_THE_CPU = "or use CPU replicas, such as devices='cpu*2'"


def check_available(devices: Sequence[torch.device]) -> None:
    """Raise `DeviceError` unless every device in `devices` can hold a replica."""
    for device in devices:
        if device.type not in ("cpu", "cuda"):
            _check_other_kind(device)
    wanted = list(dict.fromkeys(device.index for device in devices if device.type == "cuda"))
    if not wanted:
        return
    if not has_cuda_build():
        raise DeviceError(
            f"Cannot use {_names(wanted)}: this build of torch ({torch.__version__}) has no CUDA "
            f"support. Install a CUDA build (https://pytorch.org/get-started), {_USE_THE_CPU}."
        )
    count = gpu_count()
    if absent := [index for index in wanted if index >= count]:
        raise DeviceError(f"Cannot use {_names(absent)}: {_explain_absence(wanted, count)}")
    home = devices[0]
    if home.type == "cuda" and home.index >= torch.cuda.device_count():
        raise DeviceError(
            f"{home} cannot come first: this process can open only the first MIG instance in "
            f"{MASK_VARIABLE}. List cuda:0 first, or reorder that variable."
        )


def _check_other_kind(device: torch.device) -> None:
    """Check a device that is neither a CPU nor a CUDA GPU, such as an XPU."""
    backend = getattr(torch, device.type, None)
    is_available = getattr(backend, "is_available", lambda: False)()
    count = getattr(backend, "device_count", lambda: 1)() if is_available else 0
    if device.index < count:
        return
    present = f"only {count} {device.type}" if count else f"no {device.type}"
    plural = "s" if count > 1 else ""
    fix = "Leave the devices out"
    if gpu_count():
        fix = f"Use its GPUs ({_names(range(gpu_count()))})"
    raise DeviceError(
        f"Cannot use {device}: torch finds {present} device{plural} on this machine. "
        f"{fix}, {_USE_THE_CPU}."
    )


def _explain_absence(wanted: Sequence[int], count: int) -> str:
    """Say why torch sees only `count` GPUs, and what to do about it."""
    mask = Mask.current()
    if count == 0:
        if mask is not None and not mask.entries:
            cause = f" ({mask.flaw})" if mask.flaw else ""
            return f"{mask} hides every GPU{cause}. Correct or unset it, {_USE_THE_CPU}."
        masked = f" with {mask}" if mask else ""
        return (
            f"torch is built with CUDA but finds no GPU{masked}. "
            f"Run `abreast doctor` to see why, {_USE_THE_CPU}."
        )
    present = f"torch sees only {_names(range(count))}"
    if mask is None:
        return f"{present}. Choose among those, or leave the devices out to use them all."
    visible = mask.entries[:count]
    if all(str(index) in visible for index in wanted):
        renumbered = [visible.index(str(index)) for index in wanted]
        cards = "that card is" if len(wanted) == 1 else "those cards are"
        return (
            f"{mask} renumbers the GPUs from 0, so {cards} now {_listed(renumbered)}. "
            f"Ask for {renumbered} instead of {list(wanted)}, or unset the variable."
        )
    cause = ""
    if mask.flaw:
        cause = f" ({mask.flaw})"
    elif count < len(mask.entries):
        cause = f" (CUDA stops reading at {mask.entries[count]!r}, which is no GPU here)"
    return f"with {mask}, {present}{cause}. Choose among those, or change the variable."


def _names(indices: Iterable[int]) -> str:
    return _listed(f"cuda:{index}" for index in indices)


def _listed(items: Iterable[object]) -> str:
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last
