"""The real frameworks, under the known-failures file that lists what docs/findings.md describes."""

import pytest

pytestmark = pytest.mark.findings

SUBJECTS = ("ddp", "fsdp2", "hf-trainer", "trl-sft", "accelerate", "lightning", "deepspeed", "hf-trainer-deepspeed")
QUICK = ("--property", "*/short-window-*", "--cases", 1, "--max-world", 2)


def test_each_failure_is_known_and_no_entry_is_stale(isoloss, root, long):
    chosen = (*SUBJECTS, "--suite=accumulation", "--suite=world") if long else ("accelerate", *QUICK)
    run = isoloss("check", *chosen, "--shrink-time", 0, "--known-failures", root / "property_tests/known-failures.txt")
    assert run.status == 0
    assert run.results("fail")
