"""What home and every worker do alike in a pass.

replica     runs a forward under the view, and the backward passes that follow it; start here
graph       the autograd graph that a replica keeps between those
results     what a forward has returned, stored and edited
editable    the tensor arguments that a forward may edit in place
writes      what a pass has written to the model's Python state
recipe      runs a recipe, such as the script's loss, on deferred outputs
collect     brings tensors from the replicas to home
containers  changes to the containers among the arguments, by the forward or by the script
"""
