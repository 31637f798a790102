"""Random numbers under the view.

Every replica starts a call with home's generators, so a draw on replicated tensors gives one
device's numbers everywhere. At the first draw on a shard, each replica reseeds that device's
generator with a seed of its own; from then on a replicated draw is taken from home. Whether that
has happened is read from the generator's seed, not kept beside it, so that a checkpoint which
restores the generator repeats the very same draws.

With `exact_random`, nothing is reseeded: each replica draws for the whole batch and keeps its part.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast.sharding.call import Call, map_operands, map_result, operands, placed
from abreast.sharding.placement import Shard, place, shape_of, shard_of, strides_like

if TYPE_CHECKING:
    from abreast.sharding.view import View

_CPU = torch.device("cpu")


def generator_of(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


class Draws:
    """One replica's random streams during a call."""

    def __init__(self, rank: int, device: torch.device, *, exact: bool, alike: bool) -> None:
        self._rank, self._device, self._exact, self._alike = rank, device, exact, alike
        self._generators = {generator_of(_CPU), generator_of(device)}
        self._before: dict[int, Tensor] = {}
        """By the seed of each private stream: the state that the common one was left in."""
        self.on_shards_so_far = 0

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

    def is_exact_for(self, call: Call) -> bool:
        # Sampling picks tokens, which users compare between runs, and costs little.
        return self._exact or call.op.name == "multinomial" or bool(call.kwargs.get("generator"))

    def states(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def diverge(self, device: torch.device) -> None:
        generator = generator_of(device)
        self.on_shards_so_far += 1
        if generator.initial_seed() not in self._before:
            seed = hash((int(torch.randint(1 << 62, (), device=_CPU)), self._rank)) % (1 << 62)
            self._before[seed] = generator.get_state()
            generator.manual_seed(seed)

    def rejoin(self) -> None:
        """Give the script its own generators back, advanced by the seeds that were drawn."""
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
            self.diverge(call.tensors[0].device if call.tensors else self._device)
            return placed(call.func(*args, **kwargs), result)
        view, call.as_written = call.view, False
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
    def take(tensor: Tensor) -> Tensor:
        part = shard.take(tensor, view.rank)
        # Later draws are dealt out in memory order, so that order has to be kept.
        dense = part.new_empty_strided(part.shape, strides_like(tensor, part.shape))
        return place(dense.copy_(part), shard)

    return map_result(whole, take)
