"""Puts the pretend GPUs behind `torch.cuda`."""

import ctypes
import functools
import itertools
import math

import torch

from tests.support.pretend import batch_norm, machine, nccl
from tests.support.pretend.driver import driver

_SHORTCUTS = """copy_ _convolution convolution_backward native_group_norm native_layer_norm mse_loss
    smooth_l1_loss"""
"""These have a kernel for all devices that would go on to CUDA's own libraries."""
_SPARSE = "is_coalesced _coalesced_ indices values sparse_dim dense_dim clone copy_"
_LIBRARY = torch.library.Library("aten", "IMPL")


class Event:
    def __new__(cls, enable_timing=False):
        return torch.Event("cuda", enable_timing=enable_timing)


class Stream(torch.Stream):
    pass


def gru_cell(given, hidden, state, given_bias, hidden_bias):
    """Torch has no CPU kernel to lend for the fused cells."""
    x, h = (given + given_bias).chunk(3, 1), (hidden + hidden_bias).chunk(3, 1)
    new = torch.tanh(x[2] + torch.sigmoid(x[0] + h[0]) * h[2])
    return new.lerp(state, torch.sigmoid(x[1] + h[1])), given


def lstm_cell(given, hidden, cell, given_bias, hidden_bias):
    enter, forget, new, leave = (given + hidden + given_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, given


def clone_storage(storage):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


def scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(f"cuda:{at}") for part, at in zip(parts, devices, strict=False)]


def gather(tensors, dim, index):
    return torch.cat([each.to("cpu" if index == -1 else f"cuda:{index}") for each in tensors], dim)


def broadcast(tensor, devices):
    return [tensor.to(f"cuda:{index}") for index in devices]


def broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.to(f"cuda:{index}") for tensor in tensors] for index in devices]


def sleep(cycles):
    index = torch.cuda.current_device()
    if (start := driver.busy_until(index)) < math.inf:
        seconds = cycles / (1000 * torch.cuda.get_device_properties(index).clock_rate)
        driver.add_hold(index, start + seconds)


def install():
    cards = machine.install()

    def limit_memory(fraction, index):
        card = cards[index]
        limit = min(int(fraction * card.total_memory), card.free)
        driver.set_memory(index, card.total_memory, limit)

    driver.set_device_count(len(cards))
    for index, card in enumerate(cards):
        limit_memory(1, index)
        driver.refuse_context(index, card.error.encode())
    generators = tuple(torch.Generator() for _ in cards)
    for index, generator in enumerate(generators):
        driver.set_generator(index, ctypes.c_void_p(generator._cdata))
    for name in _SHORTCUTS.split():
        driver.claim_operator(name.encode(), b"CUDA")
    for name in _SPARSE.split():
        driver.claim_operator(name.encode(), b"SparseCUDA")
    _LIBRARY.impl("_efficientzerotensor", torch.zeros, "CUDA")
    for kernel in batch_norm.KERNELS:
        _LIBRARY.impl(kernel.__name__, kernel, "CUDA")
    _LIBRARY.impl("_thnn_fused_gru_cell", gru_cell, "AutogradCUDA")
    _LIBRARY.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
    for maker, overload in itertools.product(("cudnn", "miopen"), ("", ".Tensor")):
        _LIBRARY.impl(f"_use_{maker}_ctc_loss{overload}", lambda *_: False, "CUDA")

    accelerator = torch.accelerator

    def exchange_device(index):
        return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)

    def restore_device(index):
        return -1 if index < 0 else torch._C._accelerator_maybeExchangeDevice(index)

    natives = {
        "_cuda_getDeviceCount": lambda: len(cards),
        "_cuda_getDevice": torch._C._accelerator_getDeviceIndex,
        "_cuda_setDevice": torch._C._accelerator_setDeviceIndex,
        "_cuda_synchronize": accelerator.synchronize,
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_CUDAAllocator_AllocatorState": object,
        "_set_cached_tensors_enabled": bool,
        "_cuda_hasPrimaryContext": driver.has_context,
        "_cuda_isCurrentStreamCapturing": lambda: False,
        "_cuda_set_sync_debug_mode": lambda mode: driver.forbid_waits(mode == 2),
        "_cuda_sleep": sleep,
        "_cuda_emptyCache": lambda: None,
        "_cuda_memoryStats": torch._C._accelerator_getDeviceStats,
        "_cuda_resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
        "_cuda_setMemoryFraction": limit_memory,
        "_scatter": scatter,
        "_gather": gather,
        "_broadcast": broadcast,
        "_broadcast_coalesced": broadcast_coalesced,
    }
    # Dynamo tells torch's functions apart by identity, so each name needs one of its own.
    vars(torch._C).update({name: functools.partial(native) for name, native in natives.items()})
    replacements = {
        "_initialized": True,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": restore_device,
        "_get_device_properties": cards.__getitem__,
        "default_generators": generators,
        "device_count": lambda: len(cards),
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda device=None: accelerator.current_stream(device),
        "set_stream": lambda stream: accelerator.set_stream(stream),
        "Stream": Stream,
        "Event": Event,
        "mem_get_info": lambda device=None: accelerator.get_memory_info(device),
    }
    vars(torch.cuda).update(replacements)
    torch.backends.cudnn.is_acceptable, torch.backends.cudnn.enabled = lambda _: False, False
    torch.UntypedStorage.clone = clone_storage
    torch.backends.cuda.is_built = lambda: True
    torch.cuda.nccl.is_available = lambda tensors: False  # DataParallel then adds up copies.
    nccl.install()
