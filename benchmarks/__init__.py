"""Measurements, each a ratio within one run. `docs/performance.md` has the figures and methods.

python -m benchmarks.host       what a step costs the host, beside DDP
python -m benchmarks.counts     a step's Python calls, launches, collectives, messages and waits
python -m benchmarks.one_card   home's step on a real GPU beside a DDP rank's, with free links
python -m benchmarks            the race against one device, DDP and nn.DataParallel
python -m benchmarks.balance    balancing and overhead, on simulated devices
python -m benchmarks.scaling    the cost of the first steps, and of a job ten times the size
python -m benchmarks.traffic    the bytes that a step moves
python -m benchmarks.libraries  the work that stays on home, with other libraries
python -m benchmarks.finetune   a pretrained model's loss curves and text beside one device's
python -m benchmarks.soak       killed workers, and leaks
"""
