"""`make check-gpu`: what abreast does on this machine's GPUs, in a file fit for a bug report.

It uses only the public API, and no test framework. Each case has a process of its own, because a
fault may ruin a GPU for the process that provoked it.

__main__    the order of the cases, and their time limits
run         the process of one case
results     the file, and what a case needs to know
machine     versions, cards and the doctor
exactness   cuDNN, fused attention, Triton and torch.compile, beside one GPU
faults      bad labels, deaths, Ctrl-C and lack of memory
speed       step time and peak memory, beside DDP and one GPU
"""
