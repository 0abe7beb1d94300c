"""Makes a wheel fit other machines: auditwheel copies the system's libraries into it, and gives it a manylinux tag."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REQUIREMENTS = ["auditwheel>=6.2", "patchelf>=0.17"]


def repaired(wheel: Path, torch_folder: Path) -> Path:
    """Replaces the wheel. One that cannot be repaired still serves this machine, which is all that its tag claims."""
    # Torch's libraries come with torch. A second copy in the process would have its own registry of ops and threads.
    excluded = [f"--exclude={file.name}" for file in (torch_folder / "lib").glob("*.so*")]
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    problem = f"that needs `pip install {' '.join(each.partition('>')[0] for each in REQUIREMENTS)}`"
    if importlib.util.find_spec("auditwheel"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "auditwheel", "repair", *excluded, "--wheel-dir", folder, str(wheel)]
            if subprocess.run(command, env=os.environ | {"PATH": search_path}).returncode == 0:
                (result,) = Path(folder).glob("*.whl")
                wheel.unlink()
                return Path(shutil.move(result, wheel.with_name(result.name)))
        problem = "see auditwheel's message above"
    print(f"isoloss: {wheel.name} is for this machine only, and not a manylinux wheel: {problem}", file=sys.stderr)
    return wheel
