"""A recurrent VAE that writes the second sentence of a pair, given the first and a label.

It trains through its own method, `negative_elbo`, and never calls `forward`. With
`exact_random=True` its noise and dropout are those that one device would draw.

The sample data is made up (written and labelled by a language model). Use --data for your own.

    python examples/sentence_vae.py --devices 0,1 --data pairs.jsonl
"""

import argparse

import torch
from sentence_pairs import SAMPLE, read_pairs
from torch import nn
from torch.nn import functional as F

import abreast

PAD, START, END = range(3)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices(None))
parser.add_argument("--shares", help="a fixed ratio of rows, such as 3,1")
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--data", default=SAMPLE, help="JSON Lines: sentence1, sentence2, label")
args = parser.parse_args()
device = args.devices[0]


class Encoder(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(words, width), nn.Dropout(0.1))
        self.rnn = nn.GRU(width, width, batch_first=True)

    def forward(self, sentences):
        states, _ = self.rnn(self.embedding(sentences))
        real = (sentences != PAD).unsqueeze(-1)
        return (states * real).sum(1) / real.sum(1)


class PairVAE(nn.Module):
    def __init__(self, words, labels, width=96, latent=8):
        super().__init__()
        self.encoder = Encoder(words, width)
        self.label = nn.Embedding(labels, width)
        self.posterior = nn.Linear(2 * width, 2 * latent)
        self.from_latent = nn.Linear(latent, width, bias=False)
        self.embedding = nn.Embedding(words, width)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.next_word = nn.Linear(width, words)

    def decode(self, so_far, context):
        states, _ = self.decoder(self.embedding(so_far) + context.unsqueeze(1))
        return self.next_word(states)

    def negative_elbo(self, first, second, label):
        context = self.encoder(first) + self.label(label)
        mean, log_variance = self.posterior(torch.cat([context, self.encoder(second)], 1)).chunk(
            2, 1
        )
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        logits = self.decode(second[:, :-1], context + self.from_latent(latent))
        surprise = F.cross_entropy(logits.mT, second[:, 1:], ignore_index=PAD, reduction="none")
        divergence = (mean**2 + log_variance.exp() - log_variance - 1) / 2
        return surprise.sum(1) + divergence.sum(1)


try:
    pairs = read_pairs(args.data)
except ValueError as error:
    parser.error(str(error))
words = [
    "<pad>",
    "<start>",
    "<end>",
    *sorted({w for p in pairs for w in p.sentence1 + p.sentence2}),
]
labels = sorted({pair.label for pair in pairs})
word_ids = {word: index for index, word in enumerate(words)}


def padded(sentences):
    rows = [torch.tensor([START, *map(word_ids.get, sentence), END]) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


first, second = padded(p.sentence1 for p in pairs), padded(p.sentence2 for p in pairs)
label = torch.tensor([labels.index(pair.label) for pair in pairs], device=device)

torch.manual_seed(0)
model = PairVAE(len(words), len(labels)).to(device)
model = abreast.parallelize(  # The one line.
    model, args.devices, shares=args.shares, methods=["negative_elbo"], exact_random=True
)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

for epoch in range(1, args.epochs + 1):
    losses = []
    for rows in torch.randperm(len(pairs)).split(24):
        optimizer.zero_grad()
        loss = model.negative_elbo(first[rows], second[rows], label[rows]).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        losses.append(loss.detach())
    print(f"epoch {epoch}  loss {torch.stack(losses).mean():.4f}")

model.encoder.eval()  # Dropout goes off on every device.
with torch.no_grad():
    context = model.encoder(first[:6]) + model.label(label[:6])
    written = torch.full((len(context), 1), START, device=device)
    for _ in range(second.size(1)):
        written = torch.cat([written, model.decode(written, context)[:, -1:].argmax(-1)], dim=1)
for pair, row in zip(pairs, written.tolist(), strict=False):
    sentence = " ".join(words[index] for index in row[1:]).partition(" <end>")[0]
    print(f"{' '.join(pair.sentence1)}  [{pair.label}]  {sentence}")
