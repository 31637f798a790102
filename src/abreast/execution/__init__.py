"""Runs a planned call on several replicas, as one differentiable operation.

values/    nested arguments and results, and where the batch lies in them
state/     all that a forward can read beside its arguments, and how replicas follow it
rules/     what each torch call does differently on a shard, and the guard that applies it
shard      one replica's part of a call; the same code in the controller and in a worker
call       the controller's side of a forward; `stage` is its side of a backward
"""
