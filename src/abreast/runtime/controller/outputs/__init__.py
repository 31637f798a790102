"""Large outputs stay on their replicas, and the script's loss and metrics go to them.

    logits = model(x)                      a `Deferred`, with no memory on home
    flat = logits.float().flatten(0, 1)    another one: the calls are only recorded
    loss = F.cross_entropy(flat, y)        small, so this *recipe* now runs on the replicas
    loss.backward()                        goes straight to the replicas' graphs

Home builds its ordinary autograd graph all along, from tensors that have no values yet. So any
other use needs nothing but those values: it fetches the output, and then runs as on one device.

Terms in this package:

part      one replica's shard of an output
origin    a `RemoteOutput`: the deferred output that a tensor is computed from
thunk     the values of a tensor, as a computation that runs when they are first needed
lazy      a tensor is lazy while its thunk has not run
form      a tensor's shape, strides, offset and dtype
operand   a tensor of the script's own that a recipe reads, such as the labels
exposed   the script has got the memory of an output, or of a tensor computed from it
watched   the script may see a gradient on the way to an output, as through a hook
endpoint  a tensor of a call's graph at which gradients enter or leave, known by its number

The files:

policy     which outputs of a kind of call stay on the replicas
deferred   one call's outputs there: fetching them, and making them again; start here
tensor     `Deferred`, the tensor that the script holds
lazy       values that are computed when they are first needed, for home's own graph
recording  records the script's torch calls, and makes a recipe of them
remote     runs a recipe on the replicas
shortcut   sends the gradients of a recipe's results past home's graph
"""
