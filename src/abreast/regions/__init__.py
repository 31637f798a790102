"""Regions: modules that have been proven to need no other replica, and run with the view off.

dispatch      decides for each module call whether it runs natively; start here
interception  stands in front of the modules' `forward`, and runs whole those that need it
proof         records a module under the view, and watches its first native run
trace         the ops that those two runs compare
effects       whether a module's call changes Python state
table         the regions that a replica has found
trust         the controller's policy: when to prove regions, and when to forget them
module_call   a call's arguments, and how a region cuts them
handover      a cache that is passed from region to region
inlining      quicker lookups and calls inside a region
compiled      regions under `torch.compile`
"""
