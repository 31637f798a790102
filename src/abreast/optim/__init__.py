"""Keeps gradients and the optimizer's state where they are made, on a collective transport.

    backward ─ (more backwards, with no collective) ─ last backward ─ clip ─ optimizer.step()
               `.grad` is Partial                     `.grad` is Replicate, or Shard

the backward    router                decides how each pass sums its gradients; start here
                bucketed_weights      the weights in a pass's buckets, and the hooks on them
                accumulation          gradients that are not reduced yet, and their replay
the step        hooks                 finds the optimizers, and runs before each of their updates
                update                runs one of torch's optimizers on other tensors
                edits                 scaling and clipping, in a form that workers can repeat
by default      replicated            has the workers take the whole step too
                replicated_gradients  follows the gradients from the all-reduce to that step
on request      sharded               chooses the weights for a sharded step, and checks it
                sharded_step          every replica steps its own chunk of each weight
                shards                tensors of which each replica holds a chunk
                sharded_state         the optimizer's state as such tensors
for the script  remote_tensor         a tensor whose values are on the replicas
for all         replicas              a team of workers, and requests that all of them run
"""
