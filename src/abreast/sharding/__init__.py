"""The view: on every replica a forward sees the whole batch, while each holds only a part.

Sharding starts at a *heavy op*: a product, a convolution, attention, a recurrent layer or an
embedding. Its rule shards a replicated operand, and the rules of later ops pass that sharding on.

view             the torch function mode, which sends each op to its rule; start here
placement        which part of a tensor a replica holds
core             the view's state, and what rules are made of: gather, distribute, choose, sum
settings         what a view is told before a call, and what it finds out

rules            how a rule is registered
call             what a rule is given
ops/             the rules, by family
replicated       runs an op on whole tensors, when no rule applies
opaque/          code that the mode cannot see into: Functions, hooks, checkpoints, kernels

collectives      gathers and sums that autograd can differentiate
aliases          in-place writes through gathered copies
kept             what hooks have kept, which stays on home until a call reads it
draws            random numbers
masks            reproducible dropout, for audits and `verify`
devices          rewrites the devices that the model's code names
flow             numbers the tensors, so that the replicas can compare their flow of data
rowwise          a stricter view, for an audit of the first rows of a batch

operands         finds and replaces the tensors among an op's arguments
torch_functions  finds torch's functions by name
"""
