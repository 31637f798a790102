"""Redirects the devices that the model's code names: on each replica, home becomes its own."""

import torch

from abreast.errors import user_line
from abreast.failures import Refusal
from abreast.sharding.call import Call


def keep_on_own_device(call: Call) -> None:
    """Rewrite a call's device for this replica. A call that names any other GPU is refused."""
    if call.func is torch.Tensor.cuda:
        named = call.get(1, "device")
        own = _own(call, "cuda" if named is None else named)
        call.kwargs = {name: value for name, value in call.kwargs.items() if name != "device"}
        call.func, call.args = torch.Tensor.to, (call.args[0], own)
    elif call.kwargs.get("device") is not None:
        call.kwargs = {**call.kwargs, "device": _own(call, call.kwargs["device"])}
    elif call.func is torch.Tensor.to and isinstance(call.get(1, ""), str | int | torch.device):
        call.args = (call.args[0], _own(call, call.args[1]), *call.args[2:])


def _own(call: Call, named: str | int | torch.device) -> torch.device:
    """Return the device that this replica uses in place of the one named."""
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    home, own = call.view.settings.home, call.view.device
    if device.type != "cuda" or device == own:
        return device
    if home.type == "cuda" and device.index in (None, home.index):
        return own
    raise Refusal(
        f"it puts a tensor on {device}, which is not home ({home})",
        user_line(),
        "Use the device of an input or of a parameter.",
    )
