"""The pretend machine: four A100s in good order, unless PRETEND_MACHINE says otherwise.

That variable holds JSON, such as `{"cards": [{}, {"model": "T4"}], "peer_copies": "hang"}`.

cards           for each: `model`, a key of `MODELS`; `free`, the bytes that process 4242 has left;
                `error`, what creating a context fails with, or "hang"
peer_copies     "hang" or "corrupt", unless NCCL_P2P_DISABLE=1
nvls            "broken": no communicator can be made, unless NCCL_NVLS_ENABLE=0
link            "slow": rank 0 gets its data late, and never if a peer aborts first
shared_memory   "small": NCCL fails where it cannot use peer copies
"""

import json
import os
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml

from tests.devices import made_up

SETTINGS = json.loads(os.environ.get("PRETEND_MACHINE") or "{}")
OTHER_PROCESS = 4242
_CONTEXT_BYTES = 300 << 20


@dataclass(frozen=True)
class Card(made_up.Card):
    free: int
    error: str
    major: int
    minor: int = 0


def _card(number, model="A100", free=None, error=""):
    name, total, *speed = made_up.MODELS[model]
    free = total if free is None else free
    error = error or ("out of memory" if free < _CONTEXT_BYTES else "")
    major = 7 if model == "T4" else 8
    return Card(f"{number}{number}ab-cdef", name, total, *speed, free, error, major)


def install():
    """Put the cards behind NVML, and return those that CUDA shows this process."""
    cards = [_card(at, **each) for at, each in enumerate(SETTINGS.get("cards", [{}] * 4))]

    def used(card):
        return card.total_memory - card.free

    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "pretend",
        nvmlSystemGetCudaDriverVersion=lambda: 13000,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetHandleByUUID={card.full_uuid: card for card in cards}.__getitem__,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetUUID=lambda card: card.full_uuid,
        nvmlDeviceGetMemoryInfo=lambda c: SimpleNamespace(total=c.total_memory, used=used(c)),
        nvmlDeviceGetComputeRunningProcesses=lambda card: (
            [SimpleNamespace(pid=OTHER_PROCESS, usedGpuMemory=used(card))] if used(card) else []
        ),
    )
    return made_up.Machine(cards).visible()
