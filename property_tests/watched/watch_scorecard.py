"""The part of scripts/scorecard that measures `isoloss watch`."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from styles import STYLES
from watched_faults import FAULTS


def results_of(seed, pattern="*"):
    """By script and property."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).with_name("run_scripts.py"), str(seed), pattern]
        watch = [sys.executable, "-m", "isoloss", "watch", "--json", "report.json", "--", *command]
        done = subprocess.run(
            watch, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
        )
        by_script = {}
        for result in json.loads(Path(folder, "report.json").read_text())["results"]:
            by_script.setdefault(result["subject"], {})[result["property"]] = result
    assert by_script.keys() == set(fnmatch.filter([*STYLES, *FAULTS], pattern)), done.stderr[-3000:]
    return by_script


def faults_in(results):
    return {cause["id"] for each in results if each["verdict"] == "fail" for cause in each["diagnosis"]["causes"]}


def problem_with(name, results):
    """The kind of problem, if there is one."""
    if script := FAULTS.get(name):
        if results[script.caught_by]["verdict"] != "fail":
            return "missed"
        return (
            None
            if faults_in(results.values()) == faults_in([results[script.caught_by]]) == script.faults
            else "misnamed"
        )
    script, weights = STYLES[name], results["watch/token-weights"]
    if any(each["verdict"] == "fail" for each in results.values()):
        return "false alarm"
    is_read = weights["reduction"] == script.rule and (results["watch/run"]["verdict"] == "pass") == bool(script.rule)
    return (
        None if is_read and (results["watch/logged-loss"]["verdict"] == "pass" or not script.places_log) else "misread"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--only", default="*")
    plan, _ = parser.parse_known_args()
    problems, wrong, right = [], 0, 0
    for seed in range(plan.first_seed, plan.first_seed + plan.seeds):
        for name, results in results_of(seed, plan.only).items():
            wrong, right = wrong + (name in FAULTS), right + (name in STYLES)
            if problem := problem_with(name, results):
                problems.append(problem)
                print(f"{problem}: {name}, seed {seed}")
                for each in results.values():
                    print(f"    {each['verdict']} {each['property']} {faults_in([each]) or ''} {each['message']}")
    print(f"Watched scripts  {len(FAULTS)} wrong and {len(STYLES)} right ones, on {plan.seeds} seeds")
    print(f"  caught         {wrong - problems.count('missed')} of {wrong}")
    print(f"  named exactly  {wrong - problems.count('missed') - problems.count('misnamed')} of {wrong}")
    print(f"  false alarms   {problems.count('false alarm')} in {right}")
    print(f"  rule or log misread  {problems.count('misread')} in {right}")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
