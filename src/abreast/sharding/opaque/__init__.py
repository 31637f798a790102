"""Code that a torch function mode cannot see into.

A kernel is *opaque* if it reads or writes memory without torch calls that the view could follow,
as Triton's and an extension's do. A *part* is one replica's shard of a tensor, and a *term* is one
replica's addend of a `Partial` sum.

outside    patches the entry points of torch that bypass modes; start here
redirects  does so for `flex_attention` and its masks, which scripts import by name
functions  runs hand-written Functions, hooks and checkpoints under the view, also in the backward
nodes      a proxy for `grad_fn`, so that a hook on a node sees whole gradients
kernels    decides whether an opaque kernel runs on a replica's part of the batch
experiment the test that proves that it can
synthetic  the extreme operands for that test
subclasses runs the code of tensor subclasses: under the view, or else as an opaque kernel
encoder    keeps the zeros that `nn.TransformerEncoder` returns for padding
"""
