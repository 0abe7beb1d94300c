"""What `isoloss.ops.patch` saves a training step:    .venv/bin/python bench/patched_step.py [CHECKPOINT [ROWS LENGTH]]

One model takes its steps patched and unpatched in turn. Half of each row is a prompt, without targets.
"""

import copy
import sys
from typing import Any

import torch
import transformers

from isoloss import ops
from isoloss.bench.measure import Contender, measure


def main() -> None:
    name, *sizes = sys.argv[1:] or ["distilbert/distilgpt2"]
    rows, length = map(int, sizes or (4, 256))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain.to(device).train()
    ids = torch.randint(plain.config.vocab_size, (rows, length), device=device)
    labels = ids.masked_fill(torch.arange(length, device=device) < length // 2, -100)

    def step_of(model: Any) -> Any:
        def step() -> tuple[torch.Tensor, ...]:
            torch.manual_seed(0)  # Both draw the same dropout.
            loss = model(input_ids=ids, labels=labels).loss
            return torch.autograd.grad(loss, list(model.parameters()))

        return step

    right = step_of(plain)()[0]

    def check(gradients: tuple[torch.Tensor, ...]) -> tuple[float, bool]:
        error = float(gradients[0].dist(right) / right.norm())
        return error, error < 1e-4

    contenders = [
        Contender("patched", "ours", step_of(ops.patch(copy.deepcopy(plain))), check),
        Contender("unpatched", "peer", step_of(plain), check),
    ]
    for row in measure(name, contenders, device):
        if not row["seconds"]:
            sys.exit(f"{row['contender']}: {row['message']}")
        print(
            f"{row['contender']:10} {row['seconds']:.2f} s a step, {row['peak_bytes'] / 1e6:.0f} MB beyond the weights"
        )


if __name__ == "__main__":
    main()
