"""`isoloss watch` must pass a right loop on a device and name a mean of means:    watch_check.py cpu|cuda PROGRAM..."""

import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F


def train(device: str, kind: str) -> None:
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        window = [torch.randint(50, (2, length), device=device) for length in (5, 17, 9)]
        count = sum(ids[:, 1:].numel() for ids in window)
        for ids in window:
            loss = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
            (loss * (ids[:, 1:].numel() / count if kind == "right" else 1 / len(window))).backward()
        optimizer.step()
        optimizer.zero_grad()


def check(device: str, *program: str) -> None:
    for kind, status, words in (("right", 0, "a mean over all targets"), ("wrong", 1, "mean-of-means")):
        with tempfile.TemporaryDirectory() as folder:
            command = [*program, "watch", "--", sys.executable, __file__, device, kind]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != status or words not in done.stdout:
            raise SystemExit(f"{done.stdout}{done.stderr}\nthe {kind} loop got the exit status {done.returncode}")


if __name__ == "__main__":
    (train if sys.argv[2] in ("right", "wrong") else check)(*sys.argv[1:])
