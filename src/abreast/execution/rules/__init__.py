"""What a torch call does differently on a shard, and the guard that applies it.

ops, sites    what is being called, and from where
guard         the mode that checks each call against the plan and applies its rule
link          sums across replicas that autograd can differentiate
reductions, losses, batchnorm, draws, sizes    the rules
"""
