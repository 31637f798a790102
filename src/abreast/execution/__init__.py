"""Runs a planned call on several replicas, as one differentiable operation.

values/    nested arguments and results, and where the batch lies in them
state/     all that a forward can read beside its arguments, and how replicas follow it
rules/     what each torch call does differently on a shard, and the guard that applies it
job        what a call is run with; `program` is the part of it that replicas follow
call       the controller's side of a forward; `stage` is its side of a backward
requests   a worker's side of both
replica    the phases that the controller and the workers run alike, each on its `shard`
outcome    joins the replicas' results; `deferred` leaves large ones where they are
balance    deals out the rows, by the times that `clock` takes and `ledger` keeps
"""
