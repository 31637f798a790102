"""The controller's side of a split call.

the forward    forward            `forward_pass`: one attempt, from top to bottom; start here
               call               what the attempts at one call share, and recovery between them
               commit             makes an attempt's results the script's
               write_back         repeats the forward's edits on the script's own arguments
the backward   backward           `backward_pass`: one attempt, from top to bottom
               split_graph        keeps the replicas' graphs, and recovers between backward attempts
               autograd_node      ties the call into the script's autograd graph
               gates              one pass for outputs that depend on different inputs
               pass_record        what it takes to replay a pass that has not been reduced
both           exchange           sends the messages of a pass, and counts its votes
               cores              home's part of the processor, beside CPU workers
across calls   plan               what has been learnt about one kind of call
               batch              where the batch lies in its arguments
               paths              which calls have to be traced
               obstacles          what rules out a split before it is tried
rollback       generators         the random generators, beside other threads that draw
outputs        outputs/           large outputs that stay on their replicas, through the loss
               keeping            outputs that hooks keep, and the calls that those hold on to
               without_storage    the base of tensors whose values are on the replicas
               overlaps           outputs that share memory
               node_hooks         hooks on an output's `grad_fn`
               missing_gradients  hooks of tensors that get no gradient
later edits    edits              the script's edits of arguments and outputs before the backward
               saved_arguments    the arguments as they were, for a replay
               values             records of tensors' values
               saved_tensors      which tensors a backward can still read
"""
