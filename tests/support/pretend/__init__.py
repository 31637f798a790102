"""Four unkind pretend GPUs behind `torch.cuda`, so that the CUDA path runs where there is no GPU.

Tensors really are on `cuda:N` as far as torch knows. Mixing devices raises, each thread has its own
current device, and each device its own generator and autograd thread. The host runs ahead: a bad
index shows late and ruins the device for that process, a collective whose peer has died never ends,
and what was computed from an aborted one is garbage. Memory is counted, and runs out. The
arithmetic is the CPU's, so this shows nothing about real kernels, speed, or races between streams.

`python -m tests.support.pretend -m pytest -m gpu` runs Python with them.

driver.cpp    devices, streams, events
queue.cpp     how far each device has got, and its failures
memory.cpp    device memory and pinned memory
kernels.cpp   every operator
driver        loads those; counters and failing allocations, for tests
machine       the cards, and how to make them unequal, full or broken
cuda          `torch.cuda`
batch_norm    the kernels of `nn.SyncBatchNorm`
nccl          `ProcessGroupNCCL`
build         compiles them, and gives the environment that switches them on
"""
