"""A model whose `train_model()` method holds the whole training loop.

Under nn.DataParallel this would be `model.module.train_model()`, on one GPU. Here the `self(...)`
inside the loop is shared out, and the tensors that `forward` makes on `self.device` land on each
replica's own device.

An LSTM reads scikit-learn's handwritten digits, a row of pixels at a time.

    python examples/whole_loop.py --gpu 5 7
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--gpu", "--devices", nargs="+", help="such as 5 7, or 'cpu*2'")
parser.add_argument("--shares", help="a fixed ratio of rows, such as 3,1")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()
try:
    devices = abreast.parse_devices(args.gpu)
except ValueError as error:
    parser.error(str(error))


class DigitReader(nn.Module):
    def __init__(self, device, width=64):
        super().__init__()
        self.device, self.width = device, width
        self.cell = nn.LSTMCell(8, width)
        self.head = nn.Linear(width, 10)

    def forward(self, pictures):
        hidden = torch.zeros(len(pictures), self.width).to(self.device)
        memory = torch.zeros(len(pictures), self.width, device=self.device)
        for row in pictures.unbind(1):
            hidden, memory = self.cell(row, (hidden, memory))
        return self.head(hidden)

    def train_model(self, pictures, digits, epochs, held_out=300):
        pictures, digits = pictures.to(self.device), digits.to(self.device)
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        for epoch in range(1, epochs + 1):
            losses = []
            for rows in torch.randperm(len(pictures) - held_out).split(100):
                optimizer.zero_grad()
                loss = F.cross_entropy(self(pictures[rows]), digits[rows])
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            accuracy = self.accuracy(pictures[-held_out:], digits[-held_out:])
            print(f"epoch {epoch}  loss {torch.stack(losses).mean():.4f}  held out {accuracy:.1%}")

    @torch.no_grad()
    def accuracy(self, pictures, digits):
        return (self(pictures).argmax(1) == digits).sum().item() / len(digits)


torch.manual_seed(0)
data = load_digits()
model = DigitReader(devices[0])
model = abreast.parallelize(model, devices, shares=args.shares)  # The one line.
model.train_model(torch.Tensor(data.images / 16), torch.tensor(data.target), args.epochs)
