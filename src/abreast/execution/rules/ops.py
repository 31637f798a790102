"""What is known about torch's functions by name. All the rest is found out by experiment."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from abreast import torch_private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These look at a tensor without reading its values.
METADATA = _names(
    """size dim ndimension numel nelement __len__ stride storage_offset element_size data_ptr
    get_device is_contiguous is_floating_point is_complex is_inference is_conj is_neg is_signed
    is_pinned is_shared is_same_size result_type __hash__ __repr__ __format__ __dir__ device
    _is_view _is_functional_tensor _has_compatible_shallow_copy_type cudnn_is_acceptable"""
)
_TENSOR_PROPERTIES = _names("T mT H mH data real imag grad _base __cuda_array_interface__")
READS = _names("item tolist __bool__ __int__ __float__ __index__ __complex__ is_nonzero")
"""These turn a tensor into Python values, which can steer the code."""
_IN_PLACE = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__
    __ipow__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__ set_data"""
)

FOLDS = _names(
    """sum nansum count_nonzero mean var std var_mean std_mean norm linalg_norm linalg_vector_norm
    max min amax amin any all prod logsumexp"""
).union(torch_private.TRUTH_TESTS)
MIXERS = _names(
    """sort argsort topk kthvalue cumsum cumprod cummax cummin logcumsumexp softmax log_softmax
    softmin gumbel_softmax normalize roll flip diff"""
)
LOSSES = _names(
    """cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div ctc_loss
    binary_cross_entropy binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss
    hinge_embedding_loss soft_margin_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss
    triplet_margin_with_distance_loss"""
)
PRODUCTS = _names("matmul __rmatmul__ mm mv bmm dot vdot inner einsum tensordot linear")
ARITHMETIC = _names(
    """add sub mul div divide true_divide floor_divide floordiv pow rsub rdiv rpow truediv rtruediv
    eq ne lt le gt ge clamp clamp_min clamp_max clip where masked_fill fill lerp addcmul addcdiv
    full new_full full_like"""
)
"""A number given to these is a value. Given to any other that handles the batch, it is a size."""
FILLERS = {"full": 1, "new_full": 2}
"""Arithmetic that also takes a size, and how many arguments come before the value."""
COLLECTORS = _names("stack cat concat concatenate vstack hstack row_stack tensor as_tensor")
DIVIDERS = _names("unbind split split_with_sizes chunk tensor_split")
INDEXERS = _names("__getitem__ __setitem__ index_put index_put_ gather index_select")
RESHAPES = _names(
    """__getitem__ view reshape unsqueeze squeeze expand expand_as repeat repeat_interleave
    contiguous clone to type_as long int cuda cpu"""
)

# Where a function takes its dimensions, if they are not given by keyword.
_DIMS: dict[str, int | slice] = {
    **dict.fromkeys(FOLDS | MIXERS, 1),
    **dict.fromkeys(_names("cat concat stack unbind unsqueeze squeeze gather index_select"), 1),
    **dict.fromkeys(_names("narrow select scatter scatter_ argmax argmin median unflatten"), 1),
    **dict.fromkeys(_names("norm linalg_norm linalg_vector_norm topk kthvalue roll diff"), 2),
    **dict.fromkeys(_names("split chunk repeat_interleave cosine_similarity"), 2),
    **dict.fromkeys(_names("transpose swapaxes permute movedim flatten flip"), slice(1, None)),
}

# Where a function that can drop values takes the probability and the training flag.
_PLAIN_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_DROPOUTS: dict[str, tuple[tuple[int, str], tuple[int, str] | None]] = {
    **dict.fromkeys(_names(_PLAIN_DROPOUTS + " dropout_"), ((1, "p"), (2, "training"))),
    **dict.fromkeys(_names("lstm gru rnn_tanh rnn_relu"), ((5, "dropout"), (6, "train"))),
    "scaled_dot_product_attention": ((4, "dropout_p"), None),
    "multi_head_attention_forward": ((10, "dropout_p"), (13, "training")),
}
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


@dataclass(frozen=True)
class Op:
    name: str
    metadata: bool
    reads: bool
    in_place: bool
    varies: bool
    """Whether arguments other than tensors change what it does to a batch."""
    code: int
    """The same number in every process."""

    def dims(self, args: Args, kwargs: Kwargs) -> Any:
        named = kwargs.get("dim", kwargs.get("dims", kwargs.get("axis")))
        if named is not None or self.name not in _DIMS:
            return named
        where = _DIMS[self.name]
        found = args[where] if isinstance(where, slice) or where < len(args) else None
        return found if isinstance(found, int | tuple | list) and type(found) is not bool else None

    def drops(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether this is a dropout, alone or fused into something else, that is switched on."""
        if self.name not in _DROPOUTS:
            return False
        probability, training = self._dropout_arguments(args)
        on = training is None or argument(args, kwargs, *training, kwargs.get("train", True))
        return bool(on and 0 < argument(args, kwargs, *probability, 0) < 1)

    def without_dropout(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        (position, name), _ = self._dropout_arguments(args)
        if position < len(args):
            return (*args[:position], 0.0, *args[position + 1 :]), kwargs
        return args, {**kwargs, name: 0.0}

    def _dropout_arguments(self, args: Args) -> tuple[tuple[int, str], tuple[int, str] | None]:
        if self.name in RECURRENT and isinstance(args[3], list | tuple):  # A packed sequence.
            return (6, "dropout"), (7, "train")
        return _DROPOUTS[self.name]

    def variant(self, args: Args, kwargs: Kwargs) -> int:
        """A number that changes with the arguments that decide whether samples meet."""
        flags = [value for value in (*args, *kwargs.values()) if type(value) in (bool, str)]
        text = repr((self.dims(args, kwargs), flags, self.drops(args, kwargs)))
        return self.code ^ zlib.crc32(text.encode())

    def target(self, args: Args, kwargs: Kwargs) -> Any:
        """What this call writes to, if anything."""
        if self.in_place or kwargs.get("inplace") or kwargs.get("max_norm") is not None:
            return args[1] if self.name.startswith("embedding") else args[0] if args else None
        return kwargs.get("out")


@lru_cache(maxsize=4096)
def op_of(func: Callable[..., Any]) -> Op:
    name = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    metadata = name in METADATA
    if name in ("__get__", "__set__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        metadata = name == "__get__" and attribute not in _TENSOR_PROPERTIES
        name = f"{name.strip('_')}_{attribute}"
    trailing = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    flagged = name in LOSSES or name in ("batch_norm", "instance_norm", "einsum")
    return Op(
        name,
        metadata,
        reads=name in READS,
        in_place=trailing or name in _IN_PLACE,
        varies=flagged or name in _DIMS or name in _DROPOUTS,
        code=zlib.crc32(name.encode()),
    )


def flatten(value: Any) -> list[Any]:
    """The tensors, numbers and other leaves of a call's `(args, kwargs)`, in order."""
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flatten(item)]
    if isinstance(value, dict):
        return flatten([*value.values()])
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return [value]


def replace(args: Args, kwargs: Kwargs, leaves: Mapping[int, Any]) -> tuple[Args, Kwargs]:
    """The same arguments, with other leaves at some positions of `flatten`."""
    position = -1

    def rebuild(value: Any) -> Any:
        nonlocal position
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)([rebuild(item) for item in value])
        if isinstance(value, dict):
            return {key: rebuild(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(rebuild(value.start), rebuild(value.stop), rebuild(value.step))
        position += 1
        return leaves.get(position, value)

    return rebuild(args), rebuild(kwargs)
