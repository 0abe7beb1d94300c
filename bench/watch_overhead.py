"""What `isoloss watch` costs a training run:    .venv/bin/python bench/watch_overhead.py VOCABULARY WIDTH

A watched and an unwatched copy of a script take their steps in turn, so a change in the machine's speed meets both.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

STEPS, ACCUMULATION, ROWS, LENGTH, LAYERS = 500, 2, 2, 32, 4


def time_the_probe() -> list[float]:
    """The seconds that its hooks have taken so far. Two processes differ in speed by more than that."""
    seconds = [0.0]
    if guard := sys.modules.get("_isoloss.probe.guard"):
        safely = guard.safely

        def timed(*arguments: object, **keywords: object) -> object:
            began = time.perf_counter()
            result = safely(*arguments, **keywords)
            seconds[0] += time.perf_counter() - began
            return result

        vars(guard)["safely"] = timed
    return seconds


def train(vocabulary: int, width: int) -> None:
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model("llama", vocab_size=vocabulary, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    seconds, in_probe = 0.0, time_the_probe()
    for _ in range(STEPS):
        input("turn\n")
        began, logged = time.perf_counter(), 0.0
        for tokens in torch.randint(vocabulary, (ACCUMULATION, ROWS, LENGTH)):
            loss = model(tokens, labels=tokens).loss / ACCUMULATION
            loss.backward()
            logged += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {logged:.4f}")
        seconds += time.perf_counter() - began
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, *in_probe]))


def compare(vocabulary: int, width: int) -> None:
    script = [sys.executable, __file__, "--train", str(vocabulary), str(width)]
    commands = script, [str(Path(sys.executable).with_name("isoloss")), "watch", "--", *script]
    runs = [subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for each in commands]
    last_lines = ["", ""]
    for step in range(STEPS + 1):
        for index, run in enumerate(runs):
            assert run.stdin is not None
            assert run.stdout is not None
            if step:
                print(file=run.stdin, flush=True)
            last_lines[index] = next(line for line in run.stdout if not line.startswith("loss"))
    for run in runs:
        run.communicate()
        if run.returncode:
            sys.exit(f"a run has ended with status {run.returncode}")
    print(f"vocabulary {vocabulary}, width {width}, {STEPS} steps")
    without, under = map(json.loads, last_lines)
    for name, alone, watched in zip(("seconds", "peak MiB"), without, under, strict=False):
        print(f"  {name:8}  alone {alone:7.1f}  watched {watched:7.1f}  {watched / alone - 1:+.1%}")
    print(f"  the probe's hooks add {under[2] / (under[0] - under[2]):.1%} to the rest of the watched run")


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        train(*map(int, sys.argv[2:]))
    else:
        compare(*map(int, sys.argv[1:]))
