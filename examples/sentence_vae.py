"""A recurrent VAE that writes the second sentence of a pair, given the first and a label.

Its encoders are bidirectional and read packed sequences, and its decoder takes one step at a time.
It trains through its own method, `negative_elbo`, which is shared as a whole, and never calls
`forward`. With `exact_random=True` its noise and dropout are those that one device would draw.

The sample data is made up (written and labelled by a language model). Use --data for your own.

    python examples/sentence_vae.py --devices 0,1 --data pairs.jsonl
"""

import argparse
from collections import Counter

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
        self.rnn = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)

    def forward(self, sentences):
        # Packed, so that the backward direction starts at each sentence's own end.
        lengths = (sentences != PAD).sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(sentences), lengths, batch_first=True, enforce_sorted=False
        )
        _, last = self.rnn(packed)
        return torch.cat([last[0], last[1]], dim=1)


class Decoder(nn.Module):
    """One step: from the last word and the state, the next word's logits and the next state."""

    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.cell = nn.GRUCell(2 * width, width)
        self.next_word = nn.Linear(width, words)

    def forward(self, word, context, state):
        state = self.cell(torch.cat([self.embedding(word), context], dim=1), state)
        return self.next_word(state), state


class PairVAE(nn.Module):
    def __init__(self, words, labels, width=96, latent=8):
        super().__init__()
        self.first_encoder = Encoder(words, width)
        self.second_encoder = Encoder(words, width)
        self.label = nn.Embedding(labels, width)
        self.posterior = nn.Linear(2 * width, 2 * latent)
        self.from_latent = nn.Linear(latent, width, bias=False)
        self.decoder = Decoder(words, width)

    def negative_elbo(self, first, second, label):
        context = self.first_encoder(first) + self.label(label)
        both = torch.cat([context, self.second_encoder(second)], dim=1)
        mean, log_variance = self.posterior(both).chunk(2, dim=1)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        context = context + self.from_latent(latent)

        state, surprise = context.tanh(), 0
        for step in range(second.size(1) - 1):
            logits, state = self.decoder(second[:, step], context, state)
            target = second[:, step + 1]
            surprise += F.cross_entropy(logits, target, ignore_index=PAD, reduction="none")
        divergence = (mean**2 + log_variance.exp() - log_variance - 1) / 2
        return surprise + divergence.sum(1)

    def write(self, first, label, length):
        """The likeliest word at each step, with the latent at its prior's mean."""
        context = self.first_encoder(first) + self.label(label)
        state, written = context.tanh(), [torch.full_like(label, START)]
        for _ in range(length):
            logits, state = self.decoder(written[-1], context, state)
            written.append(logits.argmax(1))
        return torch.stack(written[1:], dim=1)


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
counts = Counter(pair.label for pair in pairs)
labels = sorted(counts)
print("classes:", ", ".join(f"{name} ({counts[name]})" for name in labels))
word_ids = {word: index for index, word in enumerate(words)}


def padded(sentences):
    rows = [torch.tensor([START, *map(word_ids.get, sentence), END]) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


first, second = padded(p.sentence1 for p in pairs), padded(p.sentence2 for p in pairs)
label = torch.tensor([labels.index(pair.label) for pair in pairs], device=device)

torch.manual_seed(0)
model = PairVAE(len(words), len(labels)).to(device)
model = abreast.parallelize(  # The one line.
    model, args.devices, shares=args.shares, methods=["negative_elbo", "write"], exact_random=True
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

model.eval()  # Dropout goes off on every device.
with torch.no_grad():
    written = model.write(first[:6], label[:6], second.size(1))
for pair, row in zip(pairs, written.tolist(), strict=False):
    sentence = " ".join(words[index] for index in row).partition(" <end>")[0]
    print(f"{' '.join(pair.sentence1)}  [{pair.label}]  {sentence}")
