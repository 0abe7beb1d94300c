import pytest


def test_the_engine_is_the_default_and_passes(isoloss):
    run = isoloss("check")
    assert run.status == 0
    assert run.report["schema"] == "isoloss.report/1"
    assert [subject["name"] for subject in run.report["subjects"]] == ["engine"]
    assert run.verdicts() == {"pass"}
    assert "\x1b" not in run.out + run.err


def test_the_engine_passes_every_suite_in_process_and_over_gloo(isoloss):
    run = isoloss("check", "engine")
    assert run.verdicts("in-process") == run.verdicts("distributed") == {"pass"}


def test_cuda_without_a_gpu_is_a_clear_error(isoloss, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = isoloss("check", "engine", "--device", "cuda")
    assert run.status == 3
    assert "sees no GPU" in run.err


@pytest.mark.parametrize("subject", ["ddp", "hf-trainer"])
def test_current_releases_pass(isoloss, subject):
    run = isoloss("check", subject, "--cases", 3)
    assert run.status == 0
    assert {"accumulation/uneven-tokens-update", "world/uneven-tokens-update"} <= run.results("pass").keys()


def test_trainer_4_45_takes_a_mean_of_means(isoloss, environment):
    python = environment("transformers-4.45", "transformers==4.45.2", "accelerate==1.5.2")
    run = isoloss("check", "hf-trainer", "--python", python)
    assert run.status == 1
    assert run.report["subjects"][0]["versions"]["transformers"] == "4.45.2"
    (step,) = run.results("fail")["accumulation/uneven-tokens-update"]["counterexample"]["case"]["steps"]
    counts = [sum(label != -100 for sample in batch for label in sample["labels"][1:]) for batch in step[0]]
    assert sorted(counts) == [1, 2]
    assert {"accumulation/equal-tokens-loss", "world/equal-tokens-update"} <= run.results("pass").keys()


def test_trainer_5_17_is_right_for_llama(isoloss, environment):
    python = environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0")
    run = isoloss("check", "hf-trainer", "--python", python / "bin/python")
    assert run.status == 0
    assert run.report["subjects"][0]["versions"]["transformers"] == "5.17.0"
