"""`make check-gpu`: what abreast does on this machine's GPUs, in a file fit for a bug report.

It needs no test framework. Each case has a process of its own, because a
fault may ruin a GPU for the process that provoked it.

cases       the list of cases, and how to add one; start here
__main__    the options, each case's process and time limit, and the file
lanes       which cases run side by side
run         the process of one case
results     how a case records what it found
twins       compares a script on one GPU with the same on two replicas
machine     versions, cards and the doctor
exactness   cuDNN, fused attention, Triton and torch.compile, beside one GPU
attention   `exact_random` with dropout in each kernel for attention
habits      streams, pinned memory, GradScaler, Trainer, compilers: what scripts for GPUs do
models      ResNet, ViT, BERT, GPT-2 and Llama at their real sizes
faults      bad labels, deaths, stalls, Ctrl-C and lack of memory
speed       step time and peak memory, beside DDP and one GPU
"""
