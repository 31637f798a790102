"""The view: on every replica a forward sees the whole batch, while each holds only a part.

placement     which part of a tensor a replica holds
view          the torch function mode; start here
rules, call   how a rule is registered, and what it is given
ops/          the rules, by family
replicated    ops that run on whole tensors, since no rule applies
collectives   gathers and sums that autograd can differentiate
aliases       writes through gathered copies
draws         random numbers
outside       code that the mode does not see: Functions, checkpoints, TorchScript
kernels       the proof that an opaque kernel can run on a part
rowwise       a stricter view, for the first rows of a batch
"""
