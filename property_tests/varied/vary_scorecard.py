"""The part of scripts/scorecard that measures `isoloss vary` and `isoloss check --objective own`."""

import argparse
import collections
import fnmatch
import itertools
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from own_loops import LOOPS
from varied_scripts import RIGHT, WRONG

HERE = Path(__file__).resolve().parent


def is_wrong(name):
    return name in WRONG or bool(LOOPS.get(name, ("", None))[1])


def results_of(python, name, seed):
    if name in LOOPS:
        loops, data = HERE / "own_loops.py", LOOPS[name][0]
        command = ["check", f"{loops}:{name}", "--objective", "own", "--python", python, "--seed", seed, "--cases", 1]
        command += ["--max-world", 2, "--shrink-time", 0, *(["--data", f"{loops}:{data}"] if data else [])]
        command += (
            ["--property", "accumulation/uneven-*", "--property", "accumulation/several-*"] if is_wrong(name) else []
        )
    else:
        command = ["vary", "--", python, HERE / "varied_scripts.py", name, seed, "{batch}", "{accum}", "{world}"]
    with tempfile.TemporaryDirectory() as folder:
        whole = [sys.executable, "-m", "isoloss", command[0], "--json", "r.json", *command[1:]]
        subprocess.run(list(map(str, whole)), cwd=folder, capture_output=True)
        return {each["property"]: each for each in json.loads(Path(folder, "r.json").read_text())["results"]}


def faults_in(result):
    return [cause["id"] for cause in (result["diagnosis"] or {}).get("causes", [])]


def problem_with(name, results):
    """The kind of problem, if there is one."""
    failures = [each for each in results.values() if each["verdict"] in ("fail", "hang")]
    if not is_wrong(name):
        is_unjudged = any(each["verdict"] == "error" for each in results.values())
        return "false alarm" if failures else "error" if is_unjudged else None
    if name in LOOPS:
        named = {fault for each in failures for fault in faults_in(each)}
        named |= {each["message"] for each in results.values() if each["verdict"] == "error"}
        return "missed" if not failures else None if named == {LOOPS[name][1]} else "misnamed"
    script = WRONG[name]
    caught = results[script.caught_by]
    if caught not in failures:
        return "missed"
    is_named = script.words in caught["message"] and all(faults_in(each) == [script.fault] for each in failures)
    return None if is_named else "misnamed"


def main():
    sys.path.append(str(HERE.parent))
    from warm_python import serving

    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--only", default="*")
    parser.add_argument("--jobs", type=int, default=2)
    plan, _ = parser.parse_known_args()
    names = fnmatch.filter([*RIGHT, *WRONG, *LOOPS], plan.only)
    runs = list(itertools.product(names, range(plan.first_seed, plan.first_seed + plan.seeds)))
    counts = collections.defaultdict(collections.Counter)
    with serving() as python, ThreadPoolExecutor(plan.jobs) as pool:
        for (name, seed), results in zip(runs, pool.map(lambda run: results_of(python, *run), runs), strict=True):
            problem = problem_with(name, results)
            counts["check --objective own" if name in LOOPS else "vary"].update([problem, is_wrong(name)])
            if problem:
                print(f"{problem}: {name}, seed {seed}")
            for each in results.values() if problem else ():
                if each["verdict"] not in ("pass", "unsupported") or name not in LOOPS:
                    print(
                        f"    {each['verdict']} {each['property']} {faults_in(each) or ''} {each['message']}",
                        flush=True,
                    )
    for command, count in counts.items():
        print(f"{command}, on {plan.seeds} seeds")
        print(f"  caught         {count[True] - count['missed']} of {count[True]}")
        print(f"  named exactly  {count[True] - count['missed'] - count['misnamed']} of {count[True]}")
        print(f"  false alarms   {count['false alarm']} in {count[False]}, and {count['error']} errors")
    return any(isinstance(key, str) for count in counts.values() for key in count)


if __name__ == "__main__":
    sys.exit(main())
