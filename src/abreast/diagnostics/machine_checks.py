"""What is wrong or worth knowing about a machine, each finding with its fix."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from abreast.devices.inventory import MASK_VARIABLE, Mask
from abreast.devices.spec import DEVICES_VARIABLE
from abreast.diagnostics.machine import Card, Machine
from abreast.pool.launch import ENOUGH_SHARED_MEMORY, SHARED_MEMORY_FIX

_VARIABLES = (
    MASK_VARIABLE,
    DEVICES_VARIABLE,
    "ABREAST_TIMEOUT",
    "ABREAST_TRANSPORT",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
)
# Other vendors' variables, such as MUSA_VISIBLE_DEVICES, are up to 0.9 alike.
_MISSPELLING_LIKENESS = 0.91
_INSTALL_TORCH = "https://pytorch.org/get-started"


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or worth knowing, with its fix."""

    level: Literal["note", "warning", "error"]
    """An error means that something is broken; a warning, that it may not be what was meant."""
    message: str
    fix: str


def check_machine(machine: Machine) -> list[Finding]:
    """List all findings about a machine and this process's environment variables."""
    return [
        *_check_variables(),
        *_check_cuda(machine),
        *_check_mask(machine),
        *_check_numbering(machine),
        *_check_cards(machine),
    ]


def _check_variables() -> Iterator[Finding]:
    """Look for misspelt environment variables, and for one that slows training down."""
    known = {_sorted_words(name): name for name in _VARIABLES}
    for name in sorted(os.environ.keys() - _VARIABLES):
        if alike := difflib.get_close_matches(_sorted_words(name), known, 1, _MISSPELLING_LIKENESS):
            yield Finding(
                "warning",
                f"{name} is set, but nothing reads a variable of that name.",
                f"Spell it {known[alike[0]]}.",
            )
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        yield Finding(
            "warning",
            "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel.",
            "Unset it, except while you are debugging.",
        )


def _sorted_words(name: str) -> str:
    """Sort a name's words by their initials, so that names match with their words swapped."""
    return "_".join(sorted(name.upper().split("_"), key=lambda word: word[:1]))


def _check_cuda(machine: Machine) -> Iterator[Finding]:
    """Check that there is a driver, and that this build of torch can use its GPUs."""
    if machine.driver_error:
        yield Finding(
            "warning" if machine.usable_cards or not machine.torch_cuda_version else "error",
            f"The NVIDIA driver does not answer: {machine.driver_error}.",
            "Run nvidia-smi. After a driver update, reboot; in a container, pass `--gpus all`.",
        )
    elif not machine.cards and not machine.cuda_error:
        build = "" if machine.torch_cuda_version else ", and this build of torch has no CUDA"
        yield Finding(
            "note",
            f"No NVIDIA GPU was found{build}.",
            "CPU replicas work without one: devices='cpu*2'. If there should be a GPU, install "
            "its driver, or start the container with `--gpus all`.",
        )
    if machine.torch_cuda_version is None:
        if machine.cards:
            yield Finding(
                "error",
                f"There are GPUs, but this build of torch ({machine.torch_version}) has no CUDA.",
                f"Install a CUDA build: {_INSTALL_TORCH}",
            )
    elif machine.cuda_error or (machine.cards and not machine.usable_cards and not Mask.current()):
        yield Finding(
            "error",
            f"torch cannot use the GPUs: {machine.cuda_error or 'it finds none'}",
            f"torch is built for CUDA {machine.torch_cuda_version}, and the driver runs up to CUDA "
            f"{machine.driver_cuda_version or 'an unknown version'}. If that is older, update the "
            f"driver or install a torch built for it: {_INSTALL_TORCH}",
        )


def _check_mask(machine: Machine) -> Iterator[Finding]:
    """Check that CUDA reads all of CUDA_VISIBLE_DEVICES, and that it leaves a GPU visible."""
    mask = Mask.current()
    if mask is None:
        return
    fix = "List each GPU once, with commas and no brackets, or unset the variable."
    usable = len(machine.usable_cards)
    if mask.flaw:
        yield Finding("error", f"{mask}: {mask.flaw}.", fix)
    elif not (machine.cards and machine.torch_cuda_version) or machine.cuda_error:
        return  # The mask is not why GPUs are missing, and `_check_cuda` has said what is.
    elif not mask.entries:
        yield Finding("warning", f"{mask} hides every GPU.", "Unset it to use them.")
    elif usable < len(mask.entries):
        entry = mask.entries[usable]
        yield Finding("error", f"{mask}: CUDA stops reading at {entry!r}, which is no GPU.", fix)


def _check_numbering(machine: Machine) -> Iterator[Finding]:
    """Point out where torch and nvidia-smi give the same card different numbers."""
    cards = [card for card in machine.usable_cards if card.smi_index is not None]
    if all(card.smi_index == card.torch_index for card in cards):
        return
    pairs = ", ".join(f"{card.smi_index} is cuda:{card.torch_index}" for card in cards)
    mask = Mask.current()
    entries = mask.entries if mask else [str(index) for index in range(len(cards))]
    # A number in the mask counts fastest first by default, so it may pick an unexpected card.
    reordered = any(
        entry.isdecimal() and (card.torch_index == index) != (card.smi_index == int(entry))
        for index, entry in enumerate(entries)
        for card in cards
    )
    if reordered:
        yield Finding(
            "warning",
            f"CUDA counts the fastest GPU first, unlike nvidia-smi, whose GPU {pairs}.",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make them count alike.",
        )
    else:
        yield Finding(
            "note",
            f"{mask} renumbers the GPUs: nvidia-smi's GPU {pairs}.",
            "Use torch's numbers in devices= and device_ids=.",
        )


def _check_cards(machine: Machine) -> Iterator[Finding]:
    """Point out what would slow down training on the GPUs that torch sees."""
    cards = machine.usable_cards
    if any(card.is_mig for card in cards):
        yield Finding(
            "note",
            "MIG instances cannot use NCCL, so their data goes through the host.",
            "For full speed, use whole GPUs.",
        )
    elif len(models := sorted({card.name for card in cards})) > 1:
        yield Finding(
            "note",
            f"The GPUs are unequal: {', '.join(models)}.",
            "Leave shares=None to balance them by measurement, and list first the one with the "
            "most memory: it also holds the optimizer.",
        )
    if len(cards) > 1 and not machine.has_nccl:
        yield Finding(
            "warning",
            "This build of torch has no NCCL, so data between GPUs goes through the host.",
            f"Install a Linux CUDA build: {_INSTALL_TORCH}",
        )
    room = machine.shared_memory_bytes
    if len(cards) > 1 and room is not None and room < ENOUGH_SHARED_MEMORY:
        yield Finding("note", f"/dev/shm holds only {room >> 20} MiB.", SHARED_MEMORY_FIX)
    yield from (_busy(card, cards) for card in cards if card.other_users)


def _busy(card: Card, cards: list[Card]) -> Finding:
    free = [other.torch_index for other in cards if not other.other_users]
    return Finding(
        "warning",
        f"cuda:{card.torch_index} is in use by process "
        f"{', '.join(str(user.pid) for user in card.other_users)}.",
        f"Use the free GPUs: devices={free}." if free else "Wait, or expect less speed and memory.",
    )
