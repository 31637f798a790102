"""Runs a call on several replicas, as one differentiable operation.

on the controller   plan       what is known of a kind of call
                    call       a forward: attempts, and the commit; start here
                    backward   a backward pass; `tape` ties it into the user's autograd graph
                    exchange   what both do alike: the workers' state, and the vote
                    audit      the split call against the whole one, by `comparison`
                    deferred   large outputs that stay on their replicas
on a worker         requests   its side of each
on every replica    replica    a forward under the view, and a backward on its `graph`
                    state      the model's tensors as a replica uses them
                    arguments  a call's arguments; `results`, what it returned and stored
                    routes     tensors on their way from home, and to it
"""
