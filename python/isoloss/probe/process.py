"""What the hooks of one process share."""

import os
import sys
from typing import Any

from .guard import safely
from .logs import Logs
from .recorder import Recorder


class Process:
    recorder: Recorder
    logs: Logs
    update: Any  # the step that an optimizer is taking, and whether it is skipped
    engine: Any  # DeepSpeed's, while it steps
    steps_running: int
    closures_running: int
    functions_running: int
    schedule_running: bool
    is_scaled: bool  # the gradients carry a GradScaler's factor
    has_read_scale: bool
    _end_expected_by = 0

    @classmethod
    def reset(cls) -> None:
        cls.recorder = Recorder()
        cls.logs = Logs(cls.recorder)
        cls.update = cls.engine = None
        cls.steps_running = cls.closures_running = cls.functions_running = 0
        cls.schedule_running = cls.is_scaled = cls.has_read_scale = False

    @classmethod
    def expect_end(cls) -> None:
        """A process that multiprocessing has forked ends without running `atexit`."""
        if cls._end_expected_by != os.getpid() and (util := sys.modules.get("multiprocessing.util")):
            cls._end_expected_by = os.getpid()
            util.Finalize(None, cls.end, exitpriority=0)

    @classmethod
    def end(cls) -> None:
        safely(cls.recorder.finish)
