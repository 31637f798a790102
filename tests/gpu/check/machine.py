"""Versions, cards, and what the doctor says."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys

import torch

from tests.gpu.check.results import PRETEND, Skip, check, gpus, record


def _output(*command):
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    return done.stdout.strip()


def versions():
    if not torch.cuda.is_available():
        record("FAILED", "versions", f"torch {torch.__version__} of {sys.executable} sees no GPU")
        return
    lines = [
        f"abreast {_output('git', 'describe', '--always', '--dirty') or 'of an unknown commit'}",
        f"Python {platform.python_version()} on {platform.platform()}",
        f"{len(os.sched_getaffinity(0))} cores",
        f"/dev/shm of {shutil.disk_usage('/dev/shm').total >> 20} MiB",
        f"torch {torch.__version__}, CUDA {torch.version.cuda}",
    ]
    if not PRETEND:
        nccl = torch.distributed.is_nccl_available() and torch.cuda.nccl.version()
        lines.append(f"cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}")
    if triton := next(importlib.metadata.distributions(name="triton"), None):
        lines.append(f"Triton {triton.version}")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        size = f"{card.total_memory / 2**30:.0f} GiB"
        lines.append(f"cuda:{index}: {card.name}, {size}, capability {card.major}.{card.minor}")
    settings = ("ABREAST_", "NCCL_", "TORCH_NCCL_", "CUDA_VISIBLE", "CUDA_DEVICE", "CUDA_LAUNCH")
    lines += [f"{name}={value}" for name, value in os.environ.items() if name.startswith(settings)]
    query = "--query-gpu=index,driver_version,memory.used,compute_mode"
    lines.append(_output("nvidia-smi", query, "--format=csv"))
    lines.append(_output("nvidia-smi", "topo", "-m").partition("Legend")[0])
    record("ok", "versions", f"{torch.cuda.device_count()} GPUs", "\n".join(lines))
    # The first two cards have the most to do. This line tells the parent how many cases fit.
    free = min(torch.cuda.mem_get_info(index)[0] for index in gpus(2))
    print(json.dumps({"free_gigabytes": free / 2**30, "replicas": len(gpus())}))


def _doctor():
    if not importlib.util.find_spec("typer"):
        raise Skip("the command line needs typer")
    command = [sys.executable, "-m", "abreast", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"it found something broken\n{done.stdout}{done.stderr}"
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    return "; ".join(line for line in lines if line.startswith(("Workers", "Transport", "warning")))


def doctor():
    check("doctor", _doctor)
