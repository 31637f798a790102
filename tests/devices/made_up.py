"""A made-up machine behind `torch.cuda`, which numbers its cards as the driver does."""

import os
from dataclasses import dataclass, field

import torch

GIB = 2**30
MODELS = {
    "A100": ("NVIDIA A100-SXM4-80GB", 80 * GIB, 108, 1_410_000),
    "T4": ("Tesla T4", 16 * GIB, 40, 1_590_000),
    "4090": ("NVIDIA GeForce RTX 4090", 24 * GIB, 128, 2_520_000),
    "MIG": ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 10 * GIB, 14, 1_410_000),
}


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    total_memory: int
    multi_processor_count: int
    clock_rate: int

    @property
    def full_uuid(self):
        return f"{'MIG' if 'MIG' in self.name else 'GPU'}-{self.uuid}"


@dataclass
class Machine:
    cards: list[Card]
    contexts: list[Card] = field(default_factory=list)
    latched: list[Card] | None = None

    def visible(self):
        if self.latched is not None:
            return self.latched
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = self.cards if mask is None else self._select(mask)
        return cards[:1] if cards and "MIG" in cards[0].name else cards

    def _select(self, mask):
        chosen = []
        for entry in map(str.strip, mask.split(",")):
            found = [
                card
                for number, card in enumerate(self.cards)
                if entry == str(number) or (len(entry) > 4 and card.full_uuid.startswith(entry))
            ]
            if len(found) != 1:
                break
            if found[0] in chosen:
                return []
            chosen += found
        return chosen


def install_machine(monkeypatch, *models, mask=None):
    machine = Machine([Card(f"{n}{n}ab-cdef", *MODELS[model]) for n, model in enumerate(models)])
    monkeypatch.delenv("ABREAST_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(machine.visible()))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: machine.visible()[i])
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda d: machine.contexts.append(machine.visible()[d.index])
    )
    return machine


def cuda(*indices):
    return [torch.device("cuda", index) for index in indices]
