"""Answers `isoloss bench`: first with the names of the workloads, and then with the rows of each that it asks for."""

import json
import os
import socket
from typing import Any

import torch

from isoloss.bench.workloads import workloads
from isoloss.process.lifetime import die_with_parent


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    if request["threads"]:
        torch.set_num_threads(request["threads"])
    try:
        known = workloads(request["device"], request["size"])
    except OSError as error:
        return {"problem": str(error)}
    if "name" in request:
        return {"benchmarks": known[request["name"]]()}
    facts = {"torch": torch.__version__, "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    if request["device"] == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
    return {"names": list(known), "environment": facts}


def main() -> None:
    die_with_parent()
    runner = socket.socket(fileno=int(os.environ["ISOLOSS_FD"]))
    for line in runner.makefile("rb"):
        text = json.dumps(_answer(json.loads(line)))
        # JSON has no spelling for the error of a wrong result that is not finite.
        runner.sendall(json.dumps(json.loads(text, parse_constant=lambda _: "nan")).encode() + b"\n")


if __name__ == "__main__":
    main()
