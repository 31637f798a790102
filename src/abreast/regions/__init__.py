"""Regions: modules that have been proven to need no other replica, and run with the view off.

The view costs some microseconds for each torch call, and most layers treat each row by itself. Such
a module becomes a region in two calls. The first is *recorded*: it runs under the view, which lists
its ops. The second is *checked*: it runs *natively*, with the view off, and has to repeat those
ops. Later calls with the same shapes run natively and unchecked, for as long as the region's guard
shows that the Python state which its code reads is unchanged. Only regions are compiled.

A module goes by its `index` among the snapshot's modules. *Submodules* are those at any depth.

dispatch       decides for each module call whether it runs natively; start here
interception   replaces the modules' `forward` during a pass, so that `dispatch` sees their calls
module_call    a call's arguments, and how a region cuts them
table          the regions that a replica has found
policy         the controller's policy: when to prove regions, and when to forget them
proof          records a module's call, and checks its first native run
trace          the ops that those two runs compare
effects        whether a call changes Python state, which a region must not do
handlers       whether code may catch an op's error, which a region must not do
guard          checks at each entry that the state which a region reads is unchanged
kernel_guards  the same check for the proofs of opaque kernels
handover       a quicker lookup for regions that pass a cache from one to the next
inlining       quicker attribute lookups and submodule calls inside a region
compiled       regions under `torch.compile`
"""
