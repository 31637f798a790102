"""Runs a call on several replicas, as one differentiable operation.

The code is grouped by the process that runs it:

controller/  the script's process. `forward_pass` and `backward_pass` are the place to start
worker       a worker's side of each pass
replica/     what home and every worker do alike: run the model's code under the view
messages     what the controller sends, and what each replica answers
recipes      the torch calls that lead from deferred outputs to a loss or a metric
arguments    a call's arguments, and each replica's copy of them
sealed_arguments  those that can only be pickled, such as a tokenizer's encodings
function_arguments  the script's functions among them, such as a block mask's
turns        one split call at a time in a process
"""
