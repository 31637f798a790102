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
replicated draw leaves are part of the digest. Once the digests have differed, the call takes its
values from home, and such draws with them.
"""

import functools
import os
import sys
import threading
import types
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast.sharding import masks
from abreast.sharding.call import Call, map_operands, map_result, operands, placed
from abreast.sharding.placement import Shard, place, shape_of, shard_of, strides_like
from abreast.sharding.rules import Function

if TYPE_CHECKING:
    from abreast.sharding.view import View

_PHILOX_STEP = 4
"""The offset of a CUDA generator moves in multiples of this."""
_reading = threading.RLock()
"""`get_state` may give up the GIL while it holds the generator's mutex, for which a second caller
would wait without giving up the GIL."""
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)


def generator_of(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def state_of(generator: torch.Generator) -> bytes:
    with _reading:
        return generator.get_state().numpy().tobytes()


def _after_fork() -> None:
    global _reading
    _reading = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@functools.lru_cache(maxsize=4096)
def may_draw(func: Function) -> bool:
    """False for torch's native functions that are known to draw nothing."""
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

    def __init__(self, rank: int, device: torch.device, *, exact: bool, alike: bool) -> None:
        self._rank, self._device, self._exact, self._alike = rank, device, exact, alike
        self._generators = [*dict.fromkeys((torch.default_generator, generator_of(device)))]
        self._start = {each: (each.initial_seed(), state_of(each)) for each in self._generators}
        self._before: dict[int, Tensor] = {}
        """By the seed of each private stream: the state that the common one was left in."""
        self._forks: set[bytes] = set()
        """The states from which private streams were made."""
        self._reseeded: set[torch.Generator] = set()
        """The generators that the forward has seeded with the seed that they had already."""
        self.masks = masks.this_thread.masks
        self.on_shards_so_far = 0
        """Counts the draws from private streams."""
        self.is_stochastic = False
        """The call has run dropout, or has drawn for each sample in any way."""

    @property
    def diverged(self) -> bool:
        """Whether the replicas would now draw different numbers."""
        return not self._alike or (
            bool(self._before) and any(g.initial_seed() in self._before for g in self._generators)
        )

    def differ_for(self, result: Any) -> bool:
        """Whether a replicated draw with this result differs between the replicas."""
        if not self._alike:
            return True
        found = (generator_of(tensor.device) for tensor in operands(result))
        return any(generator.initial_seed() in self._before for generator in found)

    def checksum_for(self, result: Any) -> list[int]:
        """Of the generators that a replicated draw with this result has used."""
        return [zlib.crc32(state_of(generator_of(x.device))) for x in operands(result)]

    def is_exact_for(self, call: Call) -> bool:
        # Sampling picks tokens, which users compare between runs, and costs little.
        if self._exact or call.op.name == "multinomial" or call.kwargs.get("generator"):
            return True
        return self._was_seeded(generator_of(self._device_of(call)))

    def notice_seeding(self) -> None:
        """To be called before a replicated draw, after which a new seed would no longer show."""
        for generator in self._generators:
            self._was_seeded(generator)

    def _was_seeded(self, generator: torch.Generator) -> bool:
        """Whether the model's code has set this generator's seed, and so expects certain draws."""
        seed = generator.initial_seed()
        if seed in self._before or generator not in self._start:
            return False
        first_seed, first_state = self._start[generator]
        if (state := state_of(generator)) in self._forks:  # A checkpoint is repeating a draw.
            return False
        if seed == first_seed and first_state != state == _state_after_seeding(generator, seed):
            self._reseeded.add(generator)
        return seed != first_seed or generator in self._reseeded

    def _device_of(self, call: Call) -> torch.device:
        return call.tensors[0].device if call.tensors else self._device

    def states(self) -> list[bytes]:
        return [*map(state_of, self._generators)]

    def diverge(self, device: torch.device) -> None:
        """Switch to this replica's private stream, unless the generator is on it already."""
        generator = generator_of(device)
        self.on_shards_so_far += 1
        self.is_stochastic = True
        if generator.initial_seed() not in self._before:
            self._forks.add(state_of(generator))
            seed = hash((_draw_seed(generator), self._rank)) % (1 << 62)
            self._before[seed] = generator.get_state()
            generator.manual_seed(seed)

    def before_fused_dropout(self, call: Call) -> None:
        """To be called first by the rule of an op that may have dropout fused into it."""
        if not call.draws:
            return
        self.is_stochastic = True
        if self.masks is not masks.Masks.KERNEL:
            call.args, call.kwargs = masks.without_fused_dropout(call.func, call.args, call.kwargs)
            call.view.collective_steps += 1  # A region would run it with its dropout.

    def rejoin(self) -> None:
        """Give the script its own generators back, advanced by the seeds that were drawn."""
        Draws.last_pass_finished = sys.exception() is None  # Every pass ends here, in a `finally`.
        for generator in self._generators if self._before else ():
            if (state := self._before.get(generator.initial_seed())) is not None:
                generator.set_state(state)

    def on_shards(
        self,
        call: Call,
        result: Shard | Sequence[Shard],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a call that draws for each position of its sharded operands on its own."""
        if not self.is_exact_for(call):
            self.diverge(self._device_of(call))
            return placed(call.func(*args, **kwargs), result)
        view, call.as_written, self.is_stochastic = call.view, False, True
        if self.diverged:
            return NotImplemented  # The view gathers the operands, and takes the result from home.
        whole_args, whole_kwargs = map_operands(args, kwargs, lambda x: _widened(view, x))
        drawn = call.func(*whole_args, **whole_kwargs)
        if type(result) is not Shard:
            pairs = zip(drawn, result, strict=True)
            return tuple([_own_part(view, item, shard) for item, shard in pairs])  # type: ignore[arg-type]
        part = _own_part(view, drawn, result)
        return args[0].copy_(part) if call.targets() else part


def _widened(view: "View", local: Tensor) -> Tensor:
    """The whole tensor, with ones for the others' parts: what is drawn does not depend on them."""
    if (shard := shard_of(local)) is None:
        return local
    shape = shape_of(local)
    whole = local.new_empty_strided(shape, strides_like(local, shape)).fill_(1)
    shard.put(whole, view.rank, local)
    return whole


def _own_part(view: "View", whole: Any, shard: Shard) -> Any:
    return map_result(whole, lambda x: place(_TakePart.apply(x, shard, view.rank), shard))


class _TakePart(torch.autograd.Function):
    """A replica's part of a whole tensor, which keeps the order in memory in both directions.

    Later draws are dealt out in that order. And a plain slice would hand the kernel a contiguous
    gradient where one device hands it a transposed one. Some releases of torch cache the backward
    plan of cuDNN's attention without the gradient's strides, and would misread one of the two.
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
