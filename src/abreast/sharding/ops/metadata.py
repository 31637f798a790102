"""Questions about a tensor that need none of its values. The answers are one device's."""

import sys
import traceback

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque.nodes import NodeProxy
from abreast.sharding.placement import ATTRIBUTE, shape_of, shard_of, strides_like
from abreast.sharding.rules import op_of, query, rule
from abreast.sharding.torch_functions import Args, Function, Kwargs

_MODES = ("abreast.", "torch.overrides", "torch.utils._device")
"""The modules that a question passes on its way to the answer."""


@query(
    """dtype device ndim dim ndimension requires_grad layout itemsize element_size get_device names
    is_cuda is_cpu is_xla is_xpu is_mps is_meta is_nested is_sparse is_sparse_csr is_quantized
    is_mkldnn is_floating_point is_complex is_signed is_conj is_neg is_inference is_pinned
    has_names retains_grad result_type promote_types _version __hash__ _is_zerotensor"""
)
def same_on_every_part(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    return func(*args, **kwargs)


for _func in (torch.device, torch_private.SET_GRAD_ENABLED):
    op_of(_func).query = same_on_every_part
for _name in ("_record_function_enter_new", "_record_function_exit"):
    _packet = getattr(torch.ops.profiler, _name)
    for _func in (_packet, *(getattr(_packet, overload) for overload in _packet.overloads())):
        op_of(_func).query = same_on_every_part


@query("is_leaf")
def is_leaf(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    if id(args[0]) in view.weight_positions:
        view.require_leaves()
    return func(*args, **kwargs)


@query("grad_fn")
def node(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    view.require_leaves()  # Every node leads to the weights.
    found = func(*args, **kwargs)
    if found is None or view.size == 1 or _is_asked_by_torch():
        return found
    return NodeProxy(view, found, args[0])


def _is_asked_by_torch() -> bool:
    """Whether torch's autograd or checkpoint code wants a node. It hands them to the engine."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    asker = next(name for name in modules if not name.startswith(_MODES))
    return asker.startswith(("torch.autograd.", "torch.utils.checkpoint", "torch._"))


def _shape(view: ViewCore, tensor: Tensor) -> torch.Size:
    if not hasattr(tensor, ATTRIBUTE):
        view.admit(tensor)
    return shape_of(tensor)


@query("shape")
def shape(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    return _shape(view, args[0])


@query("size")
def size(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if dim is None:
        return _shape(view, args[0])
    func(*args, **kwargs)  # For torch's own error if there is no such dimension.
    return _shape(view, args[0])[dim]


@query("__len__")
def length(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    return _shape(view, args[0])[0] if args[0].dim() else func(*args)


@query("numel nelement")
def numel(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    return _shape(view, args[0] if args else kwargs["input"]).numel()


@query("nbytes")
def nbytes(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    return _shape(view, args[0]).numel() * args[0].element_size()


@query("stride is_contiguous dim_order")
def layout_in_memory(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> object:
    tensor, whole = args[0], _shape(view, args[0])
    if (shard := shard_of(tensor)) is None:
        return func(*args, **kwargs)
    strides, local = [*tensor.stride()], tensor.shape[shard.dim]
    if strides == strides_like(tensor, tensor.shape) or local <= 1:
        strides = strides_like(tensor, whole)
    else:  # A slice or an expansion: the strides outside the sharded dimension grow with it.
        inner = strides[shard.dim]
        strides = [s * shard.length // local if s > inner > 0 else s for s in strides]
    return func(torch.empty_strided(whole, strides, device="meta"), *args[1:], **kwargs)


@query("_cudnn_rnn_flatten_weight")
def flatten_parameters(view: ViewCore, func: Function, args: Args, kwargs: Kwargs) -> None:
    """It changes no number, and would move a replica's weights to memory that no update reaches."""


@rule(
    """data_ptr const_data_ptr untyped_storage storage _typed_storage storage_offset __dlpack__
    __cuda_array_interface__ _base __reduce_ex__ __deepcopy__ share_memory"""
)
def raw_memory(call: Call) -> object:
    call.view.unseen(f"hands the memory of a part of the batch to other code (`{call.op.name}`)")
