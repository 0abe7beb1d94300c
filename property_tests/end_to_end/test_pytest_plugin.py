"""The pytest plugin under pytest-xdist."""

import re
import subprocess
import sys

import pytest

# With a bracket, which would spoil a group's name.
ARGUMENTS = "--property accumulation/*-tokens-loss --cases 1 --out out[1]"
COUNT_RUNS = """
import sys

def count(event, arguments):
    if event == "subprocess.Popen" and "--json" in arguments[1]:
        with open("runs", "a") as file:
            file.write("x")

sys.addaudithook(count)
"""


@pytest.mark.parametrize("mode", ["loadgroup", "load"])
def test_each_check_runs_once_however_the_tests_are_dealt_out(tmp_path, mode):
    (tmp_path / "conftest.py").write_text(COUNT_RUNS)
    (tmp_path / "test_it.py").write_text(
        "from isoloss.pytest_plugin import conformance_tests\n"
        f"test_it = conformance_tests(*{ARGUMENTS.split()}, '--seed', '5')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "isoloss.pytest_plugin", "-v", "-n", "2", "--dist", mode]
    done = subprocess.run([*command, f"--isoloss={ARGUMENTS}"], cwd=tmp_path, capture_output=True, text=True)
    assert "6 passed" in done.stdout, done.stdout + done.stderr
    assert (tmp_path / "runs").read_text() == "xx"
    if mode == "loadgroup":
        places = re.findall(r"\[(gw\d)\].* PASSED .*?(test_it\[|isoloss\[)", done.stdout)
        assert (len(places), len(set(places))) == (6, 2)
