"""The Python state that a forward can read besides its arguments, and the workers' copies of it.

On one device, a change to a flag, a list or a global is seen by the next forward. A worker has only
a copy, so such changes have to be found and sent. A *walk* of the model lists every mutable place
that its code can read, each as a holder. A snapshot records which objects the holders hold. Before
a call, the controller compares the holders with the last snapshot. New tensors and plain data reach
the workers as a patch; any other change needs a new walk and a new pickle. After a call, the same
comparison shows what the forward wrote, so that this can be committed or rolled back.

To *watch* a place is to give it a holder. To *follow* a value is to search it for more such places.
An *atom* is an immutable value, such as a number or a string, and is never followed.

finding it    tracing        records which functions a pass runs
              origins        whose code a function or class is: the user's, a package's or torch's
              search         follows all that the functions which ran can read
              walk           does so for a whole model, and decides what stays at home
              hooks          which of the script's forward hooks can run on every replica
              sendable       which of a library's values can be copied to a worker
watching it   holders        the mutable places, behind one interface
              tensor_state   tensors that are more than their values: with attributes, or quantised
              parametrizations  the holder for the cache of `parametrize.cached()`
              snapshot       what they held at one moment: to notice changes, and to undo them
              tracker        keeps one module's snapshot current from call to call; start here
              writers        tells a call's own writes from those of other threads
copying it    copies         keeps each worker's copy equal to a snapshot
              shipping       pickles a snapshot or a patch; `triton_kernels` and `single_dispatch`
                             are special cases
              fingerprint    checksums that show a worker's copy to be equal
              settings       torch's own switches, and the random generators
              private_draws  keeps other threads away from Python's and NumPy's generators
"""
