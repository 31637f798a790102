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
modules       stands in front of the modules, and runs whole those that need it
regions       modules that run natively
region_table  the regions that a replica has found, and which of them are in use
handover      a cache that is passed from region to region
inlining      quicker lookups and calls in a region
proof, trace  how a module is shown to be a region
"""
