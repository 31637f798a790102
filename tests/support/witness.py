"""Counts the work that each process does, without asking abreast.

Equal numbers also come from not splitting at all, so every `nn.Linear` of a model under test notes
in a file how many numbers it has computed, and in which process.
"""

import os
from collections import Counter

import torch
from torch import nn


class Linear(nn.Linear):
    log = None

    def forward(self, x):
        result = super().forward(x)
        with torch._C.DisableTorchFunction():  # Or abreast would answer for the whole batch.
            count = result.numel()
        with open(self.log, "a") as file:
            file.write(f"{os.getpid()} {count}\n")
        return result


def local_rows(tensor):
    """How many rows this process really holds. In a split call `len` is the whole batch's."""
    with torch._C.DisableTorchFunction():
        return len(tensor)


def watch(model, log):
    for module in model.modules():
        if type(module) in (nn.Linear, Linear):
            module.__class__, module.log = Linear, str(log)
    return model


def take_work(log):
    """The work by process id since the last time."""
    work = Counter()
    for line in log.read_text().splitlines() if log.exists() else ():
        process, count = map(int, line.split())
        work[process] += count
    log.write_text("")
    return work


def is_under_the_view():
    """False in a region, and in a plain run. The default device is a mode too."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "View" for mode in modes)
