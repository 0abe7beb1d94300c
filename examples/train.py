"""An ordinary training script, with the textbook's accumulation loop.    isoloss watch -- python examples/train.py

Its sentences differ in length, so each micro-batch's mean gives the tokens of short ones more weight. With --fixed, it
divides by the step's count of targets instead.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, PADDING, ACCUMULATION = 100, 0, 3


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.recurrence = nn.GRU(32, 32, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.recurrence(self.embedding(tokens))[0])
        return logits


def micro_batch() -> torch.Tensor:
    """Two sentences that count upwards."""
    sentences = [torch.arange(length) + torch.randint(1, 60, ()) for length in torch.randint(3, 40, (2,)).tolist()]
    return nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PADDING)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    is_fixed = parser.parse_args().fixed
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(1, 7):
        window = [micro_batch() for _ in range(ACCUMULATION)]
        counts = [int((tokens[:, 1:] != PADDING).sum()) for tokens in window]
        logged = 0.0
        for tokens, count in zip(window, counts, strict=True):
            mean = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PADDING)
            loss = mean * count / sum(counts) if is_fixed else mean / ACCUMULATION
            loss.backward()
            logged += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {logged:.4f}")


if __name__ == "__main__":
    main()
