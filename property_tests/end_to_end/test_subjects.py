import pytest

SMALL = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)


def test_the_engine_is_the_default_and_passes(isoloss):
    run = isoloss("check")
    assert run.status == 0
    assert run.report["schema"] == "isoloss.report/1"
    assert [subject["name"] for subject in run.report["subjects"]] == ["engine"]
    assert run.verdicts() == {"pass"}
    assert "\x1b" not in run.out + run.err


def test_the_engine_passes_every_suite_over_gloo(isoloss, long):
    run = isoloss("check", "engine", "--variant", "distributed", *(() if long else ("--cases", 1, "--max-world", 3)))
    assert run.verdicts() == {"pass"}


@pytest.mark.cold
def test_cuda_without_a_gpu_is_a_clear_error(isoloss, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = isoloss("check", "engine", "--device", "cuda")
    assert run.status == 3
    assert "sees no GPU" in run.err


@pytest.mark.findings
@pytest.mark.parametrize("subject", ["ddp", "fsdp2"])
def test_a_sum_over_the_global_count_is_right(isoloss, long, subject):
    run = isoloss("check", subject, *(() if long else SMALL))
    assert run.status == 0
    assert {"accumulation/uneven-tokens-update", "world/uneven-tokens-update"} <= run.results("pass").keys()
