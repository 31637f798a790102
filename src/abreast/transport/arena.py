"""Shared memory without a name: one memfd, of which each block is a mapping of its own.

`/dev/shm` is 64 MB in a container and outlives a killed process; a memfd has neither flaw. Offsets
are never used twice and a freed block is punched out of the file, so there is no allocator.
"""

import ctypes
import mmap
import os
import threading
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 0x1
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class Extent(NamedTuple):
    offset: int
    size: int


@cache
def _libc() -> Any:
    # Python's own mmap keeps a descriptor per mapping, and a model has thousands of tensors.
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, number]
    return libc


def _checked(result: int, action: str) -> int:
    """The result of a call to libc, which raises if it has failed."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action} shared memory: {os.strerror(number)}")
    return result


def memory_file(name: str) -> int:
    """A new memfd's descriptor. Conda's Python is built for a glibc without `os.memfd_create`."""
    return _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC), "create")


class Arena:
    def __init__(self, descriptor: int | None = None) -> None:
        """Create an arena, or open the one whose descriptor this process inherited."""
        self._owner = os.getpid() if descriptor is None else None
        self.descriptor = memory_file("abreast") if descriptor is None else descriptor
        self._end = 0
        self._lock = threading.Lock()
        self._mapped: dict[int, Extent] = {}

    def allocate(self, size: int) -> tuple[Tensor, Extent]:
        """Fresh bytes, which go back to the system when the tensor's storage dies."""
        with self._lock:
            extent = Extent(self._end, max(size, 1))
            self._end += -(-extent.size // mmap.PAGESIZE) * mmap.PAGESIZE
            os.ftruncate(self.descriptor, self._end)
        return self.open(extent), extent

    def open(self, extent: Extent) -> Tensor:
        address = self._map(None, extent, mmap.MAP_SHARED)
        self._mapped[address] = extent
        memory = (ctypes.c_char * extent.size).from_address(address)
        weakref.finalize(memory, self._unmap, address).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def extent_of(self, storage: torch.UntypedStorage) -> Extent | None:
        return self._mapped.get(storage.data_ptr())

    def make_private(self) -> None:
        """In a forked child: keep its writes away from the parent's weights."""
        for address, extent in list(self._mapped.items()):
            self._map(address, extent, mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map(self, address: int | None, extent: Extent, flags: int) -> int:
        mapped = _libc().mmap(
            address, extent.size, _READ_WRITE, flags, self.descriptor, extent.offset
        )
        return _checked(mapped, "map")

    def _unmap(self, address: int) -> None:
        size = self._mapped.pop(address).size
        if os.getpid() == self._owner:
            _libc().madvise(address, size, mmap.MADV_REMOVE)
        _libc().munmap(address, size)


@cache
def own_arena() -> Arena:
    """The controller's arena. Weights live in it, so it outlasts every pool."""
    arena = Arena()
    os.register_at_fork(after_in_child=arena.make_private)
    return arena


def move_out(storage: torch.UntypedStorage) -> None:
    """Give a storage ordinary memory again, which unlike the arena's can be resized."""
    if own_arena.cache_info().currsize and own_arena().extent_of(storage):
        torch_private.swap_memory(storage, old := storage.clone())
        # A worker's pending backward may still read the old memory.
        weakref.finalize(storage, old.nbytes).atexit = False
