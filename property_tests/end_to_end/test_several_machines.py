"""Two nodes of two ranks, each in a network namespace of its own, joined by a virtual cable and to nothing else."""

import json
import os
import subprocess
import sys

import pytest

# $1 is the folder, and the rest is the command. Node 1 has its cable pulled once the file `cut` appears.
TWO_NODES = """
set -eu
cd "$1" && shift
ip link add cable0 type veth peer name cable1
node() {
  ip link set lo up
  ip address add "10.9.0.$(($1 + 1))/24" dev "cable$1"
  ip link set "cable$1" up
  GLOO_SOCKET_IFNAME=cable$1 "$PYTHON" -m torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank "$1" \\
    --master-addr 10.9.0.1 --master-port 29500 -m isoloss "${@:2}"
}
export -f node
unshare --net bash -c 'touch ready; until ip link show cable1 &>/dev/null; do sleep 0.1; done; node 1 "$@"' - "$@" &
second=$!
until [[ -e ready ]]; do sleep 0.1; done
ip link set cable1 netns $second
(until [[ -e cut ]]; do sleep 0.1; done; ip link set cable0 down) &
node 0 "$@"
[[ -e cut ]] || wait $second
"""

LOOP = """
import os, pathlib, isoloss
right_loop = isoloss.load("{root}/examples/right_loop.py:train")

def train(case):
    pathlib.Path(f"seen-{{case.world_size}}-{{case.rank}}-{{os.environ['GLOO_SOCKET_IFNAME']}}").touch()
    right_loop(case)

def loses_a_node(case):
    if case.world_size > 1:
        pathlib.Path("cut").touch()
    right_loop(case)
"""


@pytest.fixture
def on_two_nodes(root, tmp_path, validate):
    (tmp_path / "loop.py").write_text(LOOP.format(root=root))

    def run(*arguments):
        # The process namespace ends whatever is left of the lost node.
        namespaces = [
            "unshare",
            "--user",
            "--map-root-user",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]
        command = [*namespaces, "bash", "-c", TWO_NODES, "-", tmp_path, "check", *arguments, "--json", "report.json"]
        done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, timeout=600)
        report = json.loads((tmp_path / "report.json").read_text())
        validate(report)
        return done.returncode, report

    return run


def test_the_checks_run_on_the_launchers_world(on_two_nodes, root, tmp_path):
    wrong = f"{root}/examples/wrong_loop.py:train"
    status, report = on_two_nodes(
        "loop.py:train", wrong, "--property", "world/uneven-*", "--cases", "3", "--shrink-time", "0"
    )
    assert status != 0
    assert [(each["verdict"], (each["diagnosis"] or {}).get("fault")) for each in report["results"]] == [
        *[("pass", None)] * 2,
        *[("fail", "mean-of-means")] * 2,
    ]
    seen = {file.name.removeprefix("seen-") for file in tmp_path.glob("seen-*")}
    assert {"4-0-cable0", "4-1-cable0", "4-2-cable1", "4-3-cable1", "2-0-cable0", "2-1-cable1"} <= seen


@pytest.mark.long
def test_the_frameworks_find_their_ranks_on_both_nodes(on_two_nodes):
    subjects = ("ddp", "fsdp2", "accelerate", "lightning", "hf-trainer", "trl-sft", "deepspeed", "hf-trainer-deepspeed")
    _, report = on_two_nodes(*subjects, "--property", "world/equal-tokens-update", "--cases", "2", "--shrink-time", "0")
    assert {each["subject"] for each in report["results"]} == set(subjects)
    assert {each["verdict"] for each in report["results"] if each["variant"] != "zero0-fp16"} == {"pass"}


@pytest.mark.long
def test_a_lost_node_ends_the_run_with_a_partial_report(on_two_nodes):
    status, report = on_two_nodes("loop.py:loses_a_node", "--property", "*/equal-tokens-loss")
    assert status != 0
    assert report["partial"]
    assert "node 1 is lost" in report["partial_reason"]
    assert [(each["property"], each["verdict"]) for each in report["results"]] == [
        ("accumulation/equal-tokens-loss", "pass")
    ]
