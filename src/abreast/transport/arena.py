"""Shared memory without a name: one memfd, of which each block is a mapping of its own.

`/dev/shm` is 64 MB in a container and outlives a killed process; a memfd has neither flaw. Offsets
are never used twice and a freed block is punched out of the file, so there is no allocator.

A fork does not copy shared memory, and even a private mapping of it shows what others write later.
So the blocks that hold the script's weights are copied before a fork, and the child gets that copy.
"""

import ctypes
import itertools
import mmap
import os
import threading
import weakref
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 0x1
_MREMAP_TO_ADDRESS = 0x3  # MREMAP_MAYMOVE | MREMAP_FIXED
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class Extent(NamedTuple):
    """Where a block lies in the arena's file, in bytes."""

    offset: int
    size: int


@cache
def _libc() -> ctypes.CDLL:
    """Load libc. Python's `mmap` would keep a descriptor for each of thousands of tensors."""
    # Python's own mmap keeps a descriptor per mapping, and a model has thousands of tensors.
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, number]
    libc.mremap.argtypes = [pointer, size, size, number, pointer]
    libc.mremap.restype = ctypes.c_ssize_t
    libc.memcmp.argtypes = [pointer, pointer, size]
    return libc


def _checked(result: int, action: str) -> int:
    """Return the result of a call to libc, or raise OSError if the call has failed."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action} shared memory: {os.strerror(number)}")
    return result


def memory_file(name: str) -> int:
    """Create a memfd, and return its descriptor. Conda's Python lacks `os.memfd_create`."""
    return _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC), "create")


def _in_whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class _ForkCopy:
    """Ordinary memory with the contents of some blocks, which a fork shares until it is written.

    A DataLoader forks many times in a row. All those children share one copy.
    """

    def __init__(self, blocks: dict[int, Extent]) -> None:
        self.blocks = blocks
        """The blocks that are copied, by their addresses."""
        sizes = [_in_whole_pages(extent.size) for extent in blocks.values()]
        *offsets, size = itertools.accumulate(sizes, initial=0)
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._places = [
            (address, start + offset, extent.size)
            for (address, extent), offset in zip(blocks.items(), offsets, strict=True)
        ]

    def update(self) -> None:
        """Copy the blocks that have changed since the last fork."""
        for block, copy, size in self._places:
            if _libc().memcmp(copy, block, size):  # A write would end the sharing of its pages.
                ctypes.memmove(copy, block, size)

    def replace_blocks(self) -> None:
        """In the child: move each copy to its block's address."""
        # The mmap object must never be freed: it would unmap its old addresses, which may hold
        # something else by then.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        for block, copy, size in self._places:
            _checked(_libc().mremap(copy, size, size, _MREMAP_TO_ADDRESS, block), "replace")


class Arena:
    """A file in memory that the controller allocates blocks from, and that workers map."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Create an arena, or open the one whose descriptor this process inherited."""
        self._owner = os.getpid() if descriptor is None else None
        self.descriptor = memory_file("abreast") if descriptor is None else descriptor
        self._end = 0
        self._lock = threading.Lock()
        self._mapped: dict[int, Extent] = {}
        """The blocks that this process has mapped, by address."""
        self._inherited: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        """By address: the memory of the blocks that a forked child gets a copy of."""
        self._fork_copy: _ForkCopy | None = None
        self._forking = threading.local()

    def allocate(self, size: int, *, inherited: bool = False) -> tuple[Tensor, Extent]:
        """Allocate a block, which goes back to the system when the tensor's storage is freed.

        If the block is `inherited`, a forked child finds it as it was at the fork.
        """
        with self._lock:
            extent = Extent(self._end, max(size, 1))
            self._end += _in_whole_pages(extent.size)
            os.ftruncate(self.descriptor, self._end)
        return self.open(extent, inherited=inherited), extent

    def open(self, extent: Extent, *, inherited: bool = False) -> Tensor:
        """Map a block as a tensor of bytes, until the tensor's storage is freed."""
        address = self._map(None, extent, mmap.MAP_SHARED)
        self._mapped[address] = extent
        memory = (ctypes.c_char * extent.size).from_address(address)
        weakref.finalize(memory, self._unmap, address).atexit = False
        if inherited:
            self._inherited[address] = memory
        with torch.inference_mode(False):  # The block outlives the call that first needs it.
            return torch.frombuffer(memory, dtype=torch.uint8)

    def extent_of(self, storage: torch.UntypedStorage) -> Extent | None:
        """Return where a storage lies in the arena, or None if it lies elsewhere."""
        return self._mapped.get(storage.data_ptr())

    def before_fork(self) -> None:
        """Copy the inherited blocks, for the child."""
        # These references keep other threads from freeing a block, or the copy, meanwhile.
        forking = self._forking
        forking.memory, forking.copy = dict(self._inherited.items()), None
        if blocks := {address: self._mapped[address] for address in forking.memory}:
            with self._lock:
                copy = self._fork_copy
                if copy is None or copy.blocks != blocks:
                    copy = self._fork_copy = _ForkCopy(blocks)
                copy.update()
            forking.copy = copy

    def after_fork_in_parent(self) -> None:
        vars(self._forking).clear()

    def after_fork_in_child(self) -> None:
        """Replace the inherited blocks with memory that the parent does not share."""
        if copy := self._forking.copy:
            copy.replace_blocks()
        else:  # There was no memory for a copy. At least keep the child's writes from the parent.
            for address in self._forking.memory:
                self._map(address, self._mapped[address], mmap.MAP_PRIVATE | _MAP_FIXED)
        self._inherited.clear()  # The blocks are ordinary memory now, and need no copy at a fork.
        self._fork_copy = None
        self._lock = threading.Lock()
        vars(self._forking).clear()

    def drop_fork_copy(self) -> None:
        """Leave the copy for forks to the children, so that it is freed when they end."""
        self._fork_copy = None

    def _map(self, address: int | None, extent: Extent, flags: int) -> int:
        mapped = _libc().mmap(
            address, extent.size, _READ_WRITE, flags, self.descriptor, extent.offset
        )
        return _checked(mapped, "map")

    def _unmap(self, address: int) -> None:
        size = self._mapped.pop(address).size
        if (copy := self._fork_copy) and address in copy.blocks:
            self.drop_fork_copy()
        if os.getpid() == self._owner:
            _libc().madvise(address, size, mmap.MADV_REMOVE)
        _libc().munmap(address, size)


@cache
def own_arena() -> Arena:
    """Return the controller's arena. Weights live in it, so it outlasts every pool."""
    arena = Arena()
    os.register_at_fork(
        before=arena.before_fork,
        after_in_parent=arena.after_fork_in_parent,
        after_in_child=arena.after_fork_in_child,
    )
    return arena


def move_out(storage: torch.UntypedStorage) -> None:
    """Give a storage ordinary memory again, which unlike the arena's can be resized."""
    if own_arena.cache_info().currsize and own_arena().extent_of(storage):
        torch_private.swap_memory(storage, old := storage.clone())
        # A worker's pending backward may still read the old memory.
        weakref.finalize(storage, old.nbytes).atexit = False
