"""The `isoloss` command: tells the compiled program where this Python and this package are, and becomes it."""

import os
import signal
import sys

from isoloss.native import PACKAGE, native_file


def main() -> int:
    program = native_file("isoloss")
    environment = {**os.environ, "ISOLOSS_PYTHON": sys.executable, "ISOLOSS_PACKAGE": str(PACKAGE)}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execve(program, ["isoloss", *sys.argv[1:]], environment)
    except OSError as error:
        print(f"isoloss: cannot start {program}: {error.strerror}; scripts/run builds it", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
