"""Every use of a private torch name, so that a new torch release is checked in one place.

`names` says how a private name is declared, and what happens in a release that lacks it. `patches`
lists what abreast replaces in torch and other libraries. The other files wrap one area of torch.
"""

# ruff: noqa: F403
from abreast.torch_private.autograd import *
from abreast.torch_private.compiler import *
from abreast.torch_private.flags import *
from abreast.torch_private.groups import *
from abreast.torch_private.guards import *
from abreast.torch_private.modes import *
from abreast.torch_private.modules import *
from abreast.torch_private.operators import *
from abreast.torch_private.optimizers import *
from abreast.torch_private.parametrizations import *
from abreast.torch_private.subclasses import *
from abreast.torch_private.tensors import *
