"""Four strict pretend GPUs behind `torch.cuda`, so that the CUDA path runs where there is no GPU.

Tensors really are on `cuda:N` as far as torch knows. Mixing devices raises, each thread has its own
current device, each device its own generator and autograd thread, and a wait for the device can be
forbidden. The arithmetic is the CPU's and happens at once, so this shows nothing about real
kernels, speed, or races between streams.

`python -m tests.support.pretend -m pytest -m gpu` runs Python with them.

driver.cpp    devices, streams, memory
kernels.cpp   every operator
cuda          `torch.cuda`
nccl          `ProcessGroupNCCL`
build         compiles them, and gives the environment that switches them on
"""
