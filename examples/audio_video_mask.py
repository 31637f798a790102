"""Pick one voice out of two by looking at a picture of what it says.

A model with two inputs and a mask loss, and what such projects need: initialisation, pretrained
weights, a frozen part, a learning rate per part, a hand-written loader, saving and resuming.

The pictures are scikit-learn's handwritten digits, shaken into short clips. The sound is made up:
each digit hums at its own pitch.

    python examples/audio_video_mask.py --devices 0,1 --checkpoint masks.pt
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import abreast

BANDS, FRAMES = 32, 6

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices(None))
parser.add_argument("--shares", help="a fixed ratio of rows, such as 3,1")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--checkpoint", type=Path, help="saved after each epoch; resumed if it exists")
args = parser.parse_args()
device = args.devices[0]


def picture_encoder():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 32), nn.LayerNorm(32)
    )


class Separator(nn.Module):
    def __init__(self):
        super().__init__()
        self.video = picture_encoder()
        self.audio = nn.Sequential(
            nn.Conv1d(BANDS, 64, 3, padding=1, bias=False), nn.BatchNorm1d(64), nn.ReLU()
        )
        self.mask = nn.Sequential(nn.Conv1d(64 + 32, 128, 1), nn.ReLU(), nn.Conv1d(128, BANDS, 1))

    def forward(self, audio, video):
        seen = self.video(video.flatten(0, 1)).unflatten(0, (-1, FRAMES)).transpose(1, 2)
        return self.mask(torch.cat([self.audio(audio), seen], dim=1))


def initialise(layer):
    if isinstance(layer, nn.Conv1d):
        nn.init.kaiming_normal_(layer.weight)


def pretrained_video_weights(pictures, digits):
    """Stands in for weights that you would download."""
    classifier = nn.Sequential(picture_encoder(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(classifier.parameters(), lr=1e-2)
    for rows in torch.randint(len(pictures), (100, 64)):
        optimizer.zero_grad()
        F.cross_entropy(classifier(pictures[rows]), digits[rows]).backward()
        optimizer.step()
    return classifier[0].state_dict()


def hum(digits):
    pitch = 3 * digits[:, None, None] + 2
    spectrum = torch.exp(-((torch.arange(BANDS)[:, None] - pitch) ** 2) / 2)
    return spectrum * (0.5 + torch.rand(len(digits), 1, FRAMES))


def batches(pictures, digits, size=128):
    for rows in torch.randperm(len(pictures)).split(size):
        wanted, other = (
            hum(digits[rows]),
            hum((digits[rows] + torch.randint(1, 10, rows.shape)) % 10),
        )
        video = pictures[rows, None] + 0.1 * torch.randn(len(rows), FRAMES, 1, 8, 8)
        mask = wanted / (wanted + other + 0.01)
        yield (wanted + other).to(device), video.to(device), mask.to(device)


torch.manual_seed(0)
data = load_digits()
pictures, digits = torch.Tensor(data.images[:, None] / 16), torch.tensor(data.target)

model = Separator().to(device)
model = abreast.parallelize(model, args.devices, shares=args.shares)  # The one line.

model.apply(initialise)
model.video.load_state_dict(pretrained_video_weights(pictures, digits))
model.video[0].requires_grad_(False)
optimizer = torch.optim.Adam(
    [
        {"params": model.video.parameters(), "lr": 1e-4},
        {"params": model.audio.parameters(), "lr": 3e-3},
        {"params": model.mask.parameters(), "lr": 1e-2},
    ]
)

done = 0
if args.checkpoint and args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    done = saved["epoch"]

for epoch in range(done + 1, args.epochs + 1):
    losses = []
    for audio, video, mask in batches(pictures, digits):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(audio, video), mask)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    print(f"epoch {epoch}  loss {torch.stack(losses).mean():.5f}")
    if args.checkpoint:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "random": torch.get_rng_state(), "epoch": epoch}, args.checkpoint)
