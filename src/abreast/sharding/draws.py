"""Random numbers under the view.

Every replica starts a call with home's generators, so a draw on replicated tensors gives one
device's numbers everywhere. At the first draw on a shard, each replica reseeds that device's
generator with a seed of its own, its *private stream*; from then on a replicated draw is taken from
home. The seeds follow from that generator's state alone. Whether a stream is private is read from
the generator's seed, not kept beside it, so that a checkpoint which restores the generator repeats
the very same draws.

An *exact* draw reseeds nothing: each replica draws for the whole batch and keeps its part. All
draws are exact with `exact_random`, and so are those from a seed that the forward has set itself.

Another thread of the script may move home's generators during a call. So the states that a
replicated draw leaves are part of the digest. Once the digests have differed, the call is repeated
with `Lessons.values_from_home`, under which home broadcasts the result of each replicated draw.
"""

import functools
import os
import sys
import threading
import types
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.sharding import masks
from abreast.sharding.operands import map_result, operands
from abreast.sharding.placement import Shard, place, shape_of, shard_of, strides_like
from abreast.sharding.torch_functions import Function

T = TypeVar("T")

_PHILOX_STEP = 4
"""The offset of a CUDA generator moves in multiples of this."""
_reading = threading.RLock()
"""Lets one thread at a time call `get_state`, since two can deadlock: the first may give up the GIL
while it holds the generator's mutex, and the second waits for that mutex with the GIL held."""
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)


def generator_of(device: torch.device) -> torch.Generator:
    """Return a device's default generator."""
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def state_of(generator: torch.Generator) -> bytes:
    """Return a generator's state, in a form that can be compared and hashed."""
    with _reading:
        return generator.get_state().numpy().tobytes()


def _after_fork() -> None:
    global _reading
    _reading = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@functools.lru_cache(maxsize=4096)
def may_draw(func: Function) -> bool:
    """Whether a function may draw random numbers. Only torch's native ones can be ruled out."""
    name = getattr(func, "__name__", "__call__")
    if not isinstance(func, _NATIVE) or name == "__call__":
        return True
    if name.startswith("__") or (packet := getattr(torch.ops.aten, name, None)) is None:
        return False
    overloads: Sequence[str] = getattr(packet, "overloads", tuple)()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)


@functools.lru_cache(maxsize=16)
def _state_after_seeding(generator: torch.Generator, seed: int) -> bytes:
    return state_of(generator.clone_state().manual_seed(seed))


def _draw_seed(generator: torch.Generator) -> int:
    """Advance a generator, and return a number that depends on its state alone."""
    if generator.device.type == "cpu":
        return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    # A CUDA generator is a seed and an offset. Reading a real draw would wait for the GPU.
    offset = generator.get_offset()
    generator.set_offset(offset + _PHILOX_STEP)
    return hash((generator.initial_seed(), offset))


class Draws:
    """One replica's random streams during a call."""

    last_pass_finished = False
    """Whether this process's latest pass ran to its end, and so made all its draws."""

    def __init__(
        self, rank: int, device: torch.device, *, exact: bool, same_gpu_model: bool
    ) -> None:
        self._rank, self._same_gpu_model = rank, same_gpu_model
        self.exact = exact
        """Whether every draw has to be exact."""
        self._generators = [*dict.fromkeys((torch.default_generator, generator_of(device)))]
        self._start = {each: (each.initial_seed(), state_of(each)) for each in self._generators}
        self._common_states: dict[int, Tensor] = {}
        """By each private stream's seed: the generator's state before that stream began."""
        self._forks: set[bytes] = set()
        """The states from which private streams were made."""
        self._reseeded: set[torch.Generator] = set()
        """The generators that the forward has seeded with the seed that they had already."""
        self.masks = masks.this_thread.masks
        self.on_shards_so_far = 0
        """Counts the draws from private streams."""
        self.is_stochastic = False
        """Whether the call has run dropout, or has drawn for each sample in any other way."""

    @property
    def diverged(self) -> bool:
        """Whether the replicas would now draw different numbers."""
        if not self._same_gpu_model:
            return True
        if not self._common_states:
            return False
        return any(
            generator.initial_seed() in self._common_states for generator in self._generators
        )

    def differ_for(self, result: object) -> bool:
        """Whether a replicated draw with this result differs between the replicas."""
        if not self._same_gpu_model:
            return True
        found = (generator_of(tensor.device) for tensor in operands(result))
        return any(generator.initial_seed() in self._common_states for generator in found)

    def checksum_for(self, result: object) -> list[int]:
        """Return checksums of the generators that a replicated draw with this result has used."""
        return [zlib.crc32(state_of(generator_of(x.device))) for x in operands(result)]

    def was_seeded_on(self, device: torch.device) -> bool:
        """Whether the model's code has set the seed of this device's generator."""
        return self._was_seeded(generator_of(device))

    def notice_seeding(self) -> None:
        """Record which generators the forward has reseeded, before a replicated draw hides it.

        Reseeding with the same seed shows only in the state, and only until the next draw.
        """
        for generator in self._generators:
            self._was_seeded(generator)

    def _was_seeded(self, generator: torch.Generator) -> bool:
        """Whether the model's code has set this generator's seed, and so expects certain draws."""
        seed = generator.initial_seed()
        if seed in self._common_states or generator not in self._start:
            return False
        first_seed, first_state = self._start[generator]
        if (state := state_of(generator)) in self._forks:  # A checkpoint is repeating a draw.
            return False
        has_moved = state != first_state
        if seed == first_seed and has_moved and state == _state_after_seeding(generator, seed):
            self._reseeded.add(generator)
        return seed != first_seed or generator in self._reseeded

    def states(self) -> list[bytes]:
        return [*map(state_of, self._generators)]

    def use_private_stream(self, device: torch.device) -> None:
        """Switch to this replica's private stream, unless the generator is on it already."""
        generator = generator_of(device)
        self.on_shards_so_far += 1
        self.is_stochastic = True
        if generator.initial_seed() not in self._common_states:
            self._forks.add(state_of(generator))
            seed = hash((_draw_seed(generator), self._rank)) % (1 << 62)
            self._common_states[seed] = generator.get_state()
            generator.manual_seed(seed)

    def rejoin(self) -> None:
        """Leave the private streams, so that the script goes on with its own generators.

        Each has advanced by one draw, which made the private seed.
        """
        Draws.last_pass_finished = sys.exception() is None  # Every pass ends here, in a `finally`.
        if not self._common_states:
            return
        for generator in self._generators:
            if (state := self._common_states.get(generator.initial_seed())) is not None:
                generator.set_state(state)


def widened(local: Tensor, rank: int) -> Tensor:
    """Return a tensor of the whole shape that holds this part, and ones everywhere else.

    An exact draw needs no gather, since the numbers drawn for one position do not depend on the
    values at others.
    """
    if (shard := shard_of(local)) is None:
        return local
    shape = shape_of(local)
    whole = local.new_empty_strided(shape, strides_like(local, shape)).fill_(1)
    shard.put(whole, rank, local)
    return whole


def own_part(whole: T, shard: Shard, rank: int) -> T:
    """Return this replica's part of the result of an exact draw."""
    return map_result(whole, lambda x: place(_TakePart.apply(x, shard, rank), shard))


class _TakePart(torch.autograd.Function):
    """Takes a replica's part of a tensor, and keeps the order of dimensions in memory both ways.

    The forward keeps the order because later draws fill a tensor in the order of its memory. The
    backward keeps it because a plain slice would hand the kernel a contiguous gradient where one
    device hands it a transposed one. Some releases of torch cache the backward plan of cuDNN's
    attention without the gradient's strides, and would misread one of the two.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, shard: Shard, rank: int) -> Tensor:
        ctx.place = shard, rank, whole.shape, strides_like(whole, whole.shape)
        part = shard.take(whole, rank)
        return part.new_empty_strided(part.shape, strides_like(whole, part.shape)).copy_(part)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        shard, rank, shape, strides = ctx.place
        if 0 not in grad_output.stride():
            strides = strides_like(grad_output, shape)
        gradient = grad_output.new_empty_strided(shape, strides).zero_()
        shard.put(gradient, rank, grad_output)
        return gradient, None, None
