"""Measurements, each a ratio within one run. `docs/performance.md` has the figures and methods.

python -m benchmarks            the race against one device, DDP and nn.DataParallel
python -m benchmarks.balance    balancing and overhead, on simulated devices
python -m benchmarks.scaling    the cost of planning, and of a job ten times the size
python -m benchmarks.traffic    the bytes that a step moves
python -m benchmarks.finetune   a pretrained model's loss curve beside one device's
python -m benchmarks.soak       killed workers, and leaks
"""
