"""The GPUs behind torch's device numbers. Nothing here creates a CUDA context."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pynvml
import torch

MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Mask:
    """A value of CUDA_VISIBLE_DEVICES, read as CUDA reads it. This package calls that a *mask*."""

    text: str
    entries: tuple[str, ...]
    """The entries that count, in the order of torch's numbers."""
    flaw: str | None = None
    """Why CUDA drops some of what is written, if it does."""

    @classmethod
    def parse(cls, text: str) -> Self:
        written = [entry.strip() for entry in text.strip().rstrip(",").split(",")]
        if written in ([""], ["-1"]):
            return cls(text, ())
        prefix = next((p for p in ("GPU-", "MIG-") if written[0].startswith(p)), None)
        entries: list[str] = []
        for entry in written:
            # CUDA reads numbers with strtoul, so "1gpu" is 1.
            match = re.match(rf"{prefix}.+" if prefix else r"\+?\d+", entry)
            if match is None:
                flaw = f"CUDA stops reading at {entry!r}, which is not a valid entry"
                return cls(text, tuple(entries), flaw)
            name = match[0] if prefix else str(int(match[0]))
            if name in entries:
                return cls(text, (), f"{name} is repeated, which makes CUDA hide every GPU")
            entries.append(name)
        return cls(text, tuple(entries))

    @classmethod
    def current(cls) -> Self | None:
        """Parse this process's mask. Returns None if the variable is not set."""
        text = os.environ.get(MASK_VARIABLE)
        return None if text is None else cls.parse(text)

    @property
    def lists_mig_instances(self) -> bool:
        return any(entry.startswith("MIG-") for entry in self.entries)

    def __str__(self) -> str:
        return f"{MASK_VARIABLE}={self.text}"


@dataclass(frozen=True)
class Gpu:
    """One card or MIG instance. Of an instance that this process cannot open, little is known."""

    selector: str
    """The entry of CUDA_VISIBLE_DEVICES that picks it in a new process."""
    is_mig: bool
    uuid: str | None = None
    name: str | None = None
    memory_bytes: int = 0
    nominal_speed: float = 0.0
    """Multiprocessors times clock rate; only ratios mean anything."""


@contextlib.contextmanager
def using_nvml() -> Iterator[None]:
    """Start NVML for the block. Raises `pynvml.NVMLError` if the driver does not answer."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def has_cuda_build() -> bool:
    return torch.backends.cuda.is_built()


def gpu_count() -> int:
    """Count the GPUs that can hold a replica.

    Many drivers show a process only the first MIG instance in its mask. Workers can still be
    given the others, so those count too.
    """
    count = torch.cuda.device_count()
    mask = Mask.current()
    if count and mask and mask.lists_mig_instances:
        return len(mask.entries)
    return count


def describe_gpu(index: int) -> Gpu:
    """Describe the GPU that torch calls `cuda:index`."""
    mask = Mask.current()
    entry = mask.entries[index] if mask and index < len(mask.entries) else str(index)
    if entry.startswith("MIG-") and index >= torch.cuda.device_count():
        return Gpu(entry, is_mig=True)
    properties = torch.cuda.get_device_properties(index)
    is_mig = entry.startswith("MIG-") or " MIG " in properties.name
    uuid = f"GPU-{properties.uuid}"
    return Gpu(
        # A UUID stays right if the script changed the mask or the order after CUDA had read them.
        # For a MIG instance, CUDA may report the UUID of the whole card.
        selector=entry if is_mig else uuid,
        is_mig=is_mig,
        uuid=None if is_mig else uuid,
        name=properties.name,
        memory_bytes=properties.total_memory,
        nominal_speed=properties.multi_processor_count * properties.clock_rate,
    )
