"""The `isoloss` command: tells the compiled program where this Python and this package are, and becomes it."""

import os
import signal
import sys
from importlib import metadata

from isoloss.native import PACKAGE, BuildMismatch, native_file


def main() -> int:
    try:
        program = native_file("isoloss")
    except BuildMismatch as error:
        print(f"isoloss: {error}", file=sys.stderr)
        return 3
    libraries = os.environ.get("LD_LIBRARY_PATH", "")
    torch_libraries = str(metadata.distribution("torch").locate_file("torch/lib"))
    environment = {
        **os.environ,
        "ISOLOSS_PYTHON": sys.executable,
        "ISOLOSS_PACKAGE": str(PACKAGE),
        # The program puts the user's path back once it is loaded, since its workers may have another torch.
        "ISOLOSS_USER_LIBRARIES": libraries,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [torch_libraries, libraries])),
    }
    command = [str(program), *sys.argv[1:]]
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.argv[1:2] not in (["watch"], ["vary"]):
        from isoloss.process import torchrun

        return torchrun.main(command, environment)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execve(program, command, environment)
    except OSError as error:
        print(f"isoloss: cannot start {program}: {error.strerror}", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
