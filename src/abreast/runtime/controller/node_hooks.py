"""Hooks that the script puts on the `grad_fn` of a split call's output.

That node stands for the whole call. A hook gets the output's gradient as it does on one device, but
the op that made the output, with its inputs, is on the replicas.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

from torch import Tensor

Gradients = Sequence[Tensor | None]
Hook = Callable[..., Gradients | None]

NOT_AVAILABLE = (
    "abreast: a hook on the `grad_fn` of a split call's output {what}, which only the replicas "
    "have. Put the hook on a tensor, with `Tensor.register_hook`, or on a module, with "
    "`register_full_backward_hook`."
)
_USES_INPUTS = NOT_AVAILABLE.format(what="uses the gradients of that op's inputs")


def before_node(hook: Hook) -> Hook:
    """Adapt a pre-hook, so that it sees the output's gradient and not that of the node's token."""

    def adapted(given: Gradients) -> Gradients | None:
        changed = None if given[0] is None else hook((given[0],))
        return None if changed is None else (*changed, *given[1:])

    return adapted


def after_node(hook: Hook) -> Hook:
    """Adapt a hook that runs after the node. It can neither read nor replace `grad_inputs`."""

    def adapted(_: Gradients, given: Gradients) -> None:
        if given[0] is not None and hook(_Unavailable(), (given[0],)) is not None:
            raise RuntimeError(_USES_INPUTS)

    return adapted


class _Unavailable:
    """A placeholder for a hook's `grad_inputs`, which raises on use. Most hooks ignore them."""

    def _raise(self, *_: object) -> NoReturn:
        raise RuntimeError(_USES_INPUTS)

    __getitem__ = __iter__ = __len__ = _raise
