"""A `ProcessGroupNCCL` for the pretend GPUs, over Gloo, that objects to what NCCL objects to.

A result is written only when its work is waited for, so a missing wait gives a wrong number.
"""

import contextlib
import ctypes
import os
import types

import torch
import torch.distributed as dist

from abreast import torch_private

_KILLS_THE_PROCESS = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING")


def _on_host(tensor):
    """A copy that does not count as a wait for the device."""
    if not tensor.is_cuda or not tensor.is_contiguous():
        raise RuntimeError("Tensors must be CUDA and dense")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


class Work:
    def __init__(self, work, results):
        self._work, self._results = work, results

    def is_completed(self):
        return self._work.is_completed()

    def wait(self):
        with contextlib.suppress(RuntimeError):  # NCCL does not tell the host of a dead peer.
            self._work.wait()
        while self._results:
            tensor, copy = self._results.pop()
            ctypes.memmove(tensor.data_ptr(), copy.data_ptr(), copy.nbytes)


class ProcessGroupNCCL:
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        assert all(os.environ.get(name) == "0" for name in _KILLS_THE_PROCESS)
        self._rank, self._device = rank, torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(self._device).uuid
        store.set(f"card {rank}", f"{os.environ.get('NCCL_HOSTID')} {card}")
        if len({store.get(f"card {each}") for each in range(size)}) < size:
            raise RuntimeError("Duplicate GPU detected")
        self._gloo = torch_private.gloo_group(store, rank, size, options._timeout, loopback=True)

    def _copies(self, *tensors):
        if any(tensor.device != self._device for tensor in tensors):
            raise RuntimeError(f"this communicator is for {self._device}")
        return [(tensor, _on_host(tensor)) for tensor in tensors]

    def allreduce(self, tensors):
        pairs = self._copies(*tensors)
        return Work(self._gloo.allreduce([pairs[0][1]]), pairs)

    def broadcast(self, tensor, root):
        pairs = self._copies(tensor)
        return Work(self._gloo.broadcast(pairs[0][1], root), pairs * (self._rank != root))

    def reduce(self, tensor, root):
        pairs = self._copies(tensor)
        return Work(self._gloo.reduce(pairs[0][1], root), pairs * (self._rank == root))

    def allgather(self, outputs, inputs):
        (_, own), *pairs = self._copies(*inputs, *outputs[0])
        return Work(self._gloo.allgather([[copy for _, copy in pairs]], [own]), pairs)

    def alltoall_base(self, output, given, received, sent):
        (_, own), pair = self._copies(given, output)
        return Work(self._gloo.alltoall_base(pair[1], own, received, sent), [pair])

    def abort(self):
        pass


def install():
    dist.ProcessGroupNCCL, dist.is_nccl_available = ProcessGroupNCCL, lambda: True
