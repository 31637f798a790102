"""The Python state that a forward can read beside its arguments, and the workers' copies of it.

finding it    tracing      records which functions a pass runs
              origins      whose code a function or class is: the user's, a package's or torch's
              reach        follows all that the functions which ran can read
              walk         does so for a whole model, and decides what stays at home
              sendable     which of a library's values can be copied to a worker
watching it   holders      the mutable places, behind one interface
              snapshot     what they held at one moment: to notice changes, and to undo them
              tracker      follows one module from call to call; start here
              writers      tells a call's own writes from those of other threads
copying it    copies       keeps each worker's copy equal to a snapshot
              shipping     pickles a snapshot, or a patch to it; `triton_kernels` are a special case
              fingerprint  how a worker proves its copy
              settings     torch's own switches, and the random generators
"""
