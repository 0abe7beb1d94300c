"""isoloss as its users get it: outside the checkout, in environments of their own."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from importlib import metadata

import pytest

TORCH = f"torch=={metadata.version('torch')}"
FEW = ["--property", "accumulation/*-tokens-loss", "--cases", "1", "--shrink-time", "0"]
USE_OPS = "import torch, isoloss.ops as o; print(o.cross_entropy(torch.zeros(1, 2), torch.zeros(1).long()).item())"


def run(*command, cwd=None, status=0, **variables):
    # Where no bytecode may be written, a new environment compiles torch again for every import of it.
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset} | variables
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def uv(root):
    """With pip's index, and the cache that already holds torch."""
    return lambda *arguments, **more: run(
        "bash", "-c", 'source "$0"; uv "$@"', root / "scripts/lib/setup.sh", *arguments, **more
    )


@pytest.fixture(scope="module")
def cached(root):
    """Variables for a build beside build/ and with the compiler's same name, so that the compiler's cache serves it."""
    compiler = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.*)", (root / "build/CMakeCache.txt").read_text(), re.M)[0]
    return {"CXX": compiler, "SKBUILD_BUILD_DIR": "build-wheel"}


@pytest.fixture(scope="module")
def wheel(root, tmp_path_factory, cached):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", folder, root, **cached)
    (wheel,) = folder.glob("isoloss-*.whl")
    return wheel


@pytest.fixture
def older_torch(tmp_path, uv):
    home = tmp_path / "env"
    uv("venv", "--seed", "--python", sys.executable, home)
    uv("pip", "install", "--python", home, "torch==2.11.0", "numpy")
    return home


@pytest.mark.long
def test_a_new_users_way_from_the_wheel_to_a_regression(root, tmp_path, uv, wheel):
    assert f"torch{metadata.version('torch').replace('+', '.')}" in wheel.name
    home, project = tmp_path / "env", tmp_path / "project"
    uv("venv", "--python", sys.executable, home)
    uv("pip", "install", "--python", home, wheel, TORCH, "pytest", "numpy")
    python, isoloss = home / "bin/python", home / "bin/isoloss"
    assert "0.693" in run(python, "-c", USE_OPS)
    assert re.search(r"-manylinux_\d+_\d+_\w+\.whl", wheel.name)
    (site,) = home.glob("lib/*/site-packages")
    programs = [file for file in (site / "isoloss/bin").iterdir() if file.name != "built-for-torch"]
    loaded = re.findall(r"(\S+) => (.*)", run("ldd", *programs, LD_LIBRARY_PATH=str(site / "torch/lib")))
    from_the_system = {name.partition(".")[0] for name, place in loaded if not place.startswith(str(site))}
    assert from_the_system <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++", "libutil"}
    brought = {file.name.partition("-")[0] for file in site.glob("isoloss.libs/*")}
    assert brought <= {"libbenchmark", "libfmt", "libhwy", "libpugixml", "libtomlplusplus"}
    assert str(root) not in run("readelf", "-d", *home.glob("lib/*/*/isoloss/bin/*isoloss*"))

    project.mkdir()
    (project / "test_loop.py").write_text(
        f"from isoloss.pytest_plugin import conformance_tests\ntest_loop = conformance_tests('loop.py:train', *{FEW})\n"
    )
    shutil.copy(root / "examples/right_loop.py", project / "loop.py")
    run(isoloss, "check", "loop.py:train", *FEW, "--json", "old.json", cwd=project)
    assert "3 passed" in run(python, "-m", "pytest", cwd=project)

    shutil.copy(root / "examples/wrong_loop.py", project / "loop.py")
    run(isoloss, "check", "loop.py:train", *FEW, "--json", "new.json", "--html", "new.html", cwd=project, status=1)
    assert "mean-of-means" in run(isoloss, "diff", "old.json", "new.json", cwd=project, status=1)
    assert "mean-of-means" in (project / "new.html").read_text()
    tests = run(python, "-m", "pytest", cwd=project, status=1)
    assert "1 failed, 2 passed" in tests
    assert "Cause: mean-of-means" in tests
    (project / "known.txt").write_text("* accumulation/uneven-tokens-loss mean-of-means\n")
    flag = f"--isoloss=loop.py:train {' '.join(FEW)} --known-failures known.txt"
    assert "2 passed, 1 xfailed" in run(python, "-m", "pytest", "--ignore", "test_loop.py", flag, cwd=project)

    # As a separate tool, it checks an environment that does not hold it. In one with another torch, it says what to do.
    run(isoloss, "check", "ddp", *FEW, "--python", sys.prefix, cwd=project)
    (record,) = home.glob("lib/*/*/torch-*.dist-info/METADATA")
    text = record.read_text().replace(f"Version: {metadata.version('torch')}", "Version: 2.11.0")
    record.unlink()  # It is a hard link into uv's cache.
    record.write_text(text)
    for command, status in (([isoloss, "list"], 3), ([python, "-c", USE_OPS], 1)):
        assert "has torch 2.11.0. Either build it for yours" in run(*command, status=status)


@pytest.mark.long
def test_the_wheel_runs_on_a_bare_debian(root, tmp_path, uv, wheel):
    """It needs root, and this machine must be a Debian whose Python is of the same release as the tests'."""
    run("bash", "-c", 'source "$0"; require_programs debootstrap:debootstrap', root / "scripts/lib/setup.sh")
    system, release = tmp_path / "debian", platform.freedesktop_os_release()["VERSION_CODENAME"]
    run("unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3", release, system)
    assert not [
        *system.glob("usr/lib/*/libfmt*"),
        *system.glob("usr/lib/*/libhwy*"),
        *system.glob("usr/lib/*/libgomp*"),
    ]
    (packages,) = system.glob("usr/local/lib/python3.*/dist-packages")
    uv("pip", "install", "--python", sys.executable, "--target", packages, wheel, TORCH, "numpy")

    def inside(*arguments):
        enter = 'mount -t proc proc "$0/proc" && exec chroot "$0" /usr/bin/python3 "$@"'
        return run("unshare", "--mount", "sh", "-c", enter, system, *arguments)

    assert "0.693" in inside("-c", USE_OPS)
    inside("-m", "isoloss", "check", *FEW)
    inside("-m", "isoloss", "check", "ddp", *FEW)
    assert "GB/s" in inside("-m", "isoloss", "bench", "--size", "quick", "--only", "raw-kernels")


@pytest.mark.long
def test_pip_builds_from_git_against_an_older_torch_and_keeps_it(root, tmp_path, older_torch, cached):
    programs = older_torch / "bin"
    run(programs / "pip", "install", f"git+file://{root}", **cached)
    assert "torch==2.11.0" in run(programs / "pip", "freeze")
    assert "0.693" in run(programs / "python", "-c", USE_OPS)
    run(programs / "isoloss", "check", "engine", "--suite", "world", "--cases", "1", cwd=tmp_path)
    run(programs / "isoloss", "check-loss", "--cases", "1", cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("installer", ["uv", "pipx"])
def test_a_separate_tool_checks_an_older_torch_and_keeps_it(tmp_path, uv, older_torch, wheel, installer):
    before = run(older_torch / "bin/pip", "freeze")
    places = {"UV_TOOL_DIR": "tools", "UV_TOOL_BIN_DIR": "bin", "PIPX_HOME": "pipx", "PIPX_BIN_DIR": "bin"}
    variables = {name: str(tmp_path / folder) for name, folder in places.items()}
    command = ("install", "--with", TORCH) if installer == "uv" else ("run", "pipx", "install", "--preinstall", TORCH)
    uv("tool", *command, wheel, **variables)
    run(tmp_path / "bin/isoloss", "check", "ddp", *FEW, "--python", older_torch, "--json", "report.json", cwd=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["subjects"][0]["versions"]["torch"] == "2.11.0"
    assert run(older_torch / "bin/pip", "freeze") == before


def test_an_outside_project_links_the_installed_libraries(root, tmp_path):
    run("cmake", "--install", root / "build", "--prefix", tmp_path / "prefix")
    source = shutil.copytree(root / "examples/outside_project", tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", tmp_path / "build")
    assert "loss 1.38629 on " in run(tmp_path / "build/one_step")


@pytest.mark.parametrize("job_has_isoloss", [True, pytest.param(False, marks=pytest.mark.long)])
def test_the_action_writes_a_summary(root, tmp_path, cached, job_has_isoloss):
    shutil.copy(root / "examples/wrong_loop.py", tmp_path / "$(touch oops).py")
    (tmp_path / "old.json").write_text('{"schema": "isoloss.report/1", "results": []}')
    inputs = {"INPUT_ARGUMENTS": f"'$(touch oops).py:train' {' '.join(FEW)}", "INPUT_PYTHON": sys.executable}
    inputs |= {"INPUT_BASELINE": "old.json", "INPUT_OUT": "out", "RUNNER_TEMP": str(tmp_path)}
    inputs |= {"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
    inputs |= {"PATH": f"{root}/.venv/bin:{os.defpath}" if job_has_isoloss else os.defpath} | cached
    for step in ("locate", "install"):
        run(sys.executable, root / "packaging/action.py", step, cwd=tmp_path, **inputs)
    run(sys.executable, root / "packaging/action.py", "check", cwd=tmp_path, status=1, **inputs)
    summary = (tmp_path / "summary").read_text()
    assert "1 regression" in summary
    assert "Cause: mean-of-means" in summary
    outputs = dict(line.split("=") for line in (tmp_path / "outputs").read_text().split())
    assert list(outputs) == ["wheels", "key", "built", "report"]
    assert outputs["built"] == ("false" if job_has_isoloss else "true")
    assert ET.parse(tmp_path / "out/junit.xml").getroot().get("failures") == "1"
    assert not (tmp_path / "oops").exists()

    if not job_has_isoloss:  # The next job gets the wheel from the cache, and needs no compiler.
        shutil.rmtree(tmp_path / "isoloss")
        (tmp_path / "summary").unlink()
        run(sys.executable, root / "packaging/action.py", "install", cwd=tmp_path, **inputs | {"CXX": "false"})
        assert (tmp_path / "outputs").read_text().endswith("built=false\n")
        run(sys.executable, root / "packaging/action.py", "check", cwd=tmp_path, status=1, **inputs)
        assert (tmp_path / "summary").read_text() == summary
