"""Tell which way a digit moves in a clip, with 3D convolutions.

Class weights, BatchNorm, unequal shares and a short last batch each make data parallelism drift
from one device when losses and statistics are taken per replica. Here none of them does.

The digits are scikit-learn's. Their motion is made up, and some directions are rare.

    python examples/video_classifier.py --devices 0,1 --shares 1,3
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import abreast

DIRECTIONS = [(0, 1), (0, -1), (1, 0), (-1, 0)]
FREQUENCIES = [0.6, 0.25, 0.1, 0.05]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices(None))
parser.add_argument("--shares", help="a fixed ratio of rows (default: 2,3,3,...)")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--clips", type=int, default=1500, help="how many of the 1,797 digits to use")
args = parser.parse_args()
device = args.devices[0]
# The first device also holds the optimizer, so it gets fewer rows.
shares = args.shares or [2] + [3] * (len(args.devices) - 1)


def moving_digits(count, frames=5):
    pictures = F.pad(torch.Tensor(load_digits().images[:count] / 16), (2, 2, 2, 2))
    labels = torch.multinomial(torch.tensor(FREQUENCIES), len(pictures), replacement=True)
    clips = []
    for picture, label in zip(pictures, labels, strict=True):
        down, right = DIRECTIONS[label]
        times = range(-(frames // 2), frames - frames // 2)
        clips.append(torch.stack([picture.roll((t * down, t * right), (0, 1)) for t in times]))
    return TensorDataset(torch.stack(clips).unsqueeze(1), labels)


def block(inputs, outputs, stride):
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU())


torch.manual_seed(0)
training, validation = random_split(moving_digits(args.clips), [0.8, 0.2])
counts = training.dataset.tensors[1][training.indices].bincount(minlength=len(DIRECTIONS))
criterion = nn.CrossEntropyLoss(weight=len(training) / counts.clamp(min=1)).to(device)

model = nn.Sequential(
    block(1, 8, stride=1),
    block(8, 16, stride=2),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(16, len(DIRECTIONS)),
).to(device)
model = abreast.parallelize(model, args.devices, shares=shares)  # The one line.
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(1, args.epochs + 1):
    model.train()
    losses = []
    for clips, labels in DataLoader(training, batch_size=70, shuffle=True):
        optimizer.zero_grad()
        loss = criterion(model(clips.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    model.eval()
    correct = 0
    with torch.no_grad():
        for clips, labels in DataLoader(validation, batch_size=128):
            correct += (model(clips.to(device)).argmax(1).cpu() == labels).sum().item()
    accuracy = correct / len(validation)
    print(f"epoch {epoch}  loss {torch.stack(losses).mean():.4f}  validation {accuracy:.1%}")
