"""What home and every worker do alike in a pass.

replica     runs a forward under the view, and the backward passes that follow it; start here
graph       the autograd graph that a replica keeps between those
results     what a forward has returned and stored
writes      what a pass has written to the model's Python state
collect     brings tensors from the replicas to home
containers  the script's changes to a call's containers, between its forward and its backward
"""
