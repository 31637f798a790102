"""All that a forward can read beside its arguments, and how replicas follow it.

walk       finds it, starting from a module
holders    the places where it is kept
snapshot   what they held at one moment: to notice changes, undo them, and swap tensors
copies     keeps the workers' copies equal to a snapshot
shipping   pickles a model for a worker, with the `registries` of the packages it comes from
settings   torch's own switches and the random generators
"""
