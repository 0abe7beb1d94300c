import shutil
import subprocess
import sys
import sysconfig

import pytest

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "my-framework"
version = "1.2.3"

[project.entry-points."isoloss.subjects"]
mine = "my_loop:train"
mine-absent = "my_absent_module:train"
mine-module = "my_loop"
ddp = "my_loop:train"

[tool.setuptools]
py-modules = ["my_loop"]
"""
QUICK = ("--property", "accumulation/*-tokens-update", "--cases", 2, "--shrink-time", 0)


@pytest.fixture(scope="module")
def python(tmp_path_factory, root):
    """An environment that borrows this one's torch, with the wrong example loop installed as a package."""
    source, environment = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("environment")
    (source / "pyproject.toml").write_text(PROJECT)
    shutil.copy(root / "examples/wrong_loop.py", source / "my_loop.py")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["pip", "install", "--offline", "--no-cache", "--no-build-isolation", "--python", environment, source]
    subprocess.run([root / ".venv/bin/uv", *install], check=True)
    shutil.rmtree(source)
    return environment


def test_an_installed_subject_is_listed_only_in_its_environment(isoloss, python):
    run = isoloss("list", "--python", python)
    assert run.status == 0
    (line,) = [line for line in run.out.splitlines() if line.split()[:1] == ["mine"]]
    assert "my-framework 1.2.3" in line
    assert "my-framework" not in isoloss("list").out


def test_it_cannot_take_a_built_in_name(isoloss, python):
    (line,) = [line for line in isoloss("list", "--python", python).out.splitlines() if line.split()[:1] == ["ddp"]]
    assert "my-framework" not in line


def test_it_runs_and_the_report_has_its_version(isoloss, python):
    run = isoloss("check", "mine", "--python", python, *QUICK)
    assert run.status == 1
    assert run.report["subjects"][0]["versions"]["my-framework"] == "1.2.3"
    assert run.results("pass").keys() == {"accumulation/equal-tokens-update"}
    assert run.results("fail").keys() == {"accumulation/uneven-tokens-update"}


@pytest.mark.parametrize(
    ("subject", "message"), [("mine-absent", "my_absent_module"), ("mine-module", "must name a function")]
)
def test_a_broken_entry_point_is_an_error(isoloss, python, subject, message):
    run = isoloss("check", subject, "--python", python, *QUICK)
    assert run.status == 3
    assert message in run.err
