"""Runs a call on several replicas, as one differentiable operation.

on the controller   call       a forward: each `attempt` at it, until one can `commit`; start here
                    plan       what is known of a kind of call, such as where its `batch` lies
                    backward   a backward pass; `tape` ties it into the user's autograd graph
                    exchange   what both do alike: the workers' state, and the vote
                    deferred   large outputs that stay on their replicas
on a worker         requests   its side of each
on every replica    replica    a forward under the view, and a backward on its `graph`
                    state      the model's tensors as a replica uses them
                    stand_ins  what it differentiates in their place; `inbox` takes the gradients
                    arguments  a call's arguments; `results`, what it returned and stored
                    routes     tensors on their way from home, and to it
"""
