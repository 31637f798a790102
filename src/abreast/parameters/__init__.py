"""The model's tensors on all replicas: where they lie, and how values and gradients travel.

store      one for each pool: lays tensors out in buckets, and tracks workers' copies; start here
weights    one model's tensors as a replica uses them
stand_ins  the tensors that a replica differentiates in place of the originals
packed     finds what belongs to frozen, quantised weights, so that it travels only once
freshness  decides which buckets have to be broadcast again
reducer    hands gradients to the transport, a bucket at a time
sums       what a replica keeps of the gradients after their reduction

[Note: weight tensors]
Here a *weight* is any dense tensor that the model holds: a parameter, a buffer or a plain
attribute. It goes by its position in the model's snapshot, which is the same on every replica. A
sparse or quantised tensor is a *composite*: it is no weight itself, but the dense tensors that hold
its data are. A weight appears in up to four roles:

    original      The script's own tensor, on home. It owns its storage, so a layer that is saved
                  alone makes a small file. Only an original keeps a `.grad` after a pass.
    worker copy   A worker's tensor for an original. On the shared transport it maps the original's
                  memory. On the others it is a copy, which a broadcast keeps up to date.
                  `WorkerCopies` is the controller's record of these copies.
    stand-in      A tensor with the memory of an original or a worker copy, and an autograd history
                  of its own. During a pass it takes the place of each weight that needs a gradient.
    bucket slice  The weight's values or its gradient in a flat buffer, on the way between replicas.

And it is treated in one of two ways:

    writable      A forward may write to it, as BatchNorm does to its statistics. Home backs it up
                  before each pass, and sends it with each pass.
    read-only     It is broadcast only when it has changed. A write to it stops the pass, which is
                  then repeated with that weight as a writable one.
"""
