"""Parses the lists of devices and of shares that users write."""

import argparse
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from abreast.devices.inventory import gpu_count

DeviceSpec: TypeAlias = str | int | torch.device | Iterable[str | int | torch.device] | None

DEVICES_VARIABLE = "ABREAST_DEVICES"
_EXAMPLES = "Write devices as in '0,1', '0-3', 'cuda:1,3,4', 'cuda:0,cpu' or 'cpu*4'."
_MAX_INDEX = 127  # torch keeps a device's index in a signed byte
_TERM = re.compile(
    r"""
    (?: (?P<type>[a-z_][a-z0-9_]*) (?: :(?=\d) | (?=\*|$) ) )?
    (?: (?P<first>\d+) (?: -(?P<last>\d+) )? )?
    (?: \*(?P<copies>\d+) )?
    """,
    re.VERBOSE,
)


class DeviceError(ValueError, argparse.ArgumentTypeError):
    """Devices or shares that cannot be used.

    argparse replaces the message of a plain ValueError with its own, hence the second base.
    """


def parse_devices(spec: DeviceSpec = None) -> list[torch.device]:
    """Turn a description of devices into a list, without checking that they exist.

    Accepts `[5, 7]`, `range(4)`, `"5,7"`, `"0-3"`, `"cuda:1,3,4"`, `["cuda:0", "cpu"]` and
    `"cpu*4"`. A repeated device is another replica. `None` means `ABREAST_DEVICES` if it is set,
    else every visible GPU, else one CPU; under torchrun, this process's part of those. Works as
    an argparse `type`.
    """
    if spec is None:
        return own_part(_default_devices())
    _reject_bare_number(spec)
    devices = _parse_item(spec)
    if not devices:
        raise DeviceError(f"{spec!r} names no device. {_EXAMPLES}")
    return devices


def parse_shares(
    shares: str | Iterable[float | str] | None, count: int
) -> tuple[float, ...] | None:
    """Check the ratio in which `count` devices share a batch, given as `[3, 1]` or `"3,1"`."""
    if shares is None:
        return None
    example = f"one number per device, such as {[1] * count}"
    if not isinstance(shares, Iterable):
        raise DeviceError(f"shares={shares!r} is not a list. Give {example}.")
    if isinstance(shares, Mapping | set | frozenset | bytes | bytearray):
        flaw = "has no order" if isinstance(shares, set | frozenset) else "is not a list"
        raise DeviceError(
            f"shares={shares!r} is a {type(shares).__name__}, which {flaw}. Give {example}, in "
            "the order of the devices."
        )
    if getattr(shares, "ndim", 1) != 1:
        raise DeviceError(f"shares={shares!r} is not a flat list. Give {example}.")
    items = _split_terms(shares) if isinstance(shares, str) else list(shares)
    written = f"shares={shares if isinstance(shares, str) else items!r}"
    values = []
    for item in items:
        value = _as_number(item)
        if value is None:
            raise DeviceError(f"{written}: {item!r} is not a number. Give {example}.")
        if not math.isfinite(value) or value < 0:
            raise DeviceError(
                f"{written}: {item!r} is not a finite number of zero or more. Give {example}."
            )
        values.append(value)
    if len(values) != count:
        raise DeviceError(
            f"{written} has {_counted(len(values), 'number')} for {_counted(count, 'device')}. "
            f"Give {example}."
        )
    if not math.isfinite(sum(values)):
        raise DeviceError(f"{written} is too large to add up. Give {example}.")
    if not any(values):
        raise DeviceError(f"{written} gives no device any work. Give {example}.")
    if values[0] == 0:
        raise DeviceError(
            f"{written} gives no work to the first device, which holds the model and always takes "
            "part. Raise its share above zero, or list another device first."
        )
    return tuple(values)


def _as_number(share: float | str) -> float | None:
    """Convert one share to a float. Returns None if it is not a number, and for a bool."""
    if isinstance(share, bool):
        return None
    try:
        return float(share)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def devices_from_environment() -> str:
    """Return the text of ABREAST_DEVICES, which is empty if the variable names no devices."""
    return os.environ.get(DEVICES_VARIABLE, "").strip()


def own_part(devices: list[torch.device]) -> list[torch.device]:
    """Return this process's part of the devices that torchrun's processes on a host share."""
    # Scripts that also run under a launcher set LOCAL_RANK=-1 to say that there is none.
    rank = max(int(os.environ.get("LOCAL_RANK", 0)), 0)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    start = len(devices) * rank // processes
    stop = len(devices) * (rank + 1) // processes
    # With more processes than devices, neighbouring processes use the same device.
    return devices[start:stop] or [devices[start % len(devices)]]


def _default_devices() -> list[torch.device]:
    if text := devices_from_environment():
        try:
            return parse_devices(text)
        except DeviceError as error:
            raise DeviceError(f"In {DEVICES_VARIABLE}: {error}") from None
    return [torch.device("cuda", index) for index in range(gpu_count())] or [torch.device("cpu")]


def _reject_bare_number(spec: object) -> None:
    """Raise for a spec such as `2`, which could mean two GPUs or GPU number 2."""
    if not isinstance(spec, str | numbers.Integral) or not str(spec).strip().isdecimal():
        return
    number = int(spec)
    if number == 0:  # Nobody means "no devices".
        return
    several = "one GPU, write 'cuda:0'" if number == 1 else f"{number} GPUs, write '0-{number - 1}'"
    raise DeviceError(
        f"A bare {number} is ambiguous as a list of devices. For {several} (or range({number})). "
        f"For GPU number {number}, write 'cuda:{number}' (or [{number}])."
    )


def _parse_item(item: object) -> list[torch.device]:
    """Parse a device, a GPU's number, a string, or a list of any of these."""
    if isinstance(item, torch.device):
        return [_device(item.type, item.index or 0)]
    if isinstance(item, str):
        return _parse_text(item)
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return [_device("cuda", int(item))]
    if isinstance(item, Mapping):
        raise DeviceError(
            f"{item!r} is a {type(item).__name__}, not a list of devices. List the devices, and "
            "give their ratio of rows apart, as in devices=[0, 1], shares=[3, 1]."
        )
    if isinstance(item, set | frozenset) and len(item) > 1:
        raise DeviceError(
            f"{item!r} is a set, which has no order, and the first device holds the model. "
            "Give a list."
        )
    # Bytes, tensors and NumPy's 0-d arrays count as iterable, but are no lists of devices.
    is_scalar = getattr(item, "ndim", 1) == 0
    is_raw_data = isinstance(item, bytes | bytearray | torch.Tensor)
    if isinstance(item, Iterable) and not is_scalar and not is_raw_data:
        return [device for part in item for device in _parse_item(part)]
    raise DeviceError(f"{item!r} is not a device. {_EXAMPLES}")


def _parse_text(text: str) -> list[torch.device]:
    """Parse terms of the form `type:first-last*copies`, in which most parts are optional."""
    devices = []
    numbered_type = "cuda"  # In "xpu:1,3" the 3 is an XPU too.
    for term in _split_terms(re.sub(r"\s*([*:-])\s*", r"\1", text.lower())):
        match = _TERM.fullmatch(term)
        if match is None or not (match["type"] or match["first"]):
            context = "" if term == text else f" (in {text!r})"
            raise DeviceError(f"{term!r}{context} is not a device. {_EXAMPLES}")
        device_type = match["type"] or numbered_type
        if device_type != "cpu":
            numbered_type = device_type
        first = int(match["first"] or 0)
        last = int(match["last"] or first)
        copies = int(match["copies"] or 1)
        if last < first:
            raise DeviceError(f"The range {term!r} runs backwards. Write '{last}-{first}'.")
        if copies == 0:
            raise DeviceError(f"{term!r} asks for no replicas. Put 1 or more after the '*'.")
        devices += [_device(device_type, index) for index in range(first, last + 1)] * copies
    return devices


def _device(device_type: str, index: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type == "meta":
        raise DeviceError(f"The 'meta' device holds no data, so it cannot train. {_EXAMPLES}")
    if not 0 <= index <= _MAX_INDEX:
        raise DeviceError(
            f"{index} is not a device number: they run from 0 to {_MAX_INDEX}. "
            "For the CPU, write 'cpu'."
        )
    try:
        return torch.device(device_type, index)
    except RuntimeError:
        raise DeviceError(f"torch knows no device type {device_type!r}. {_EXAMPLES}") from None


def _split_terms(text: str) -> list[str]:
    return text.strip().strip("[]()").replace(",", " ").split()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
