import pytest


@pytest.mark.cold
def test_the_right_loop_passes_and_the_wrong_one_fails(isoloss, root, long):
    for seed in range(20 if long else 1):
        right = isoloss("check", f"{root}/examples/right_loop.py:train", "--seed", seed)
        assert right.status == 0
        assert all(result["cases"] > 0 for result in right.results("pass").values())
        assert {"accumulation/uneven-tokens-update", "world/replicas-agree"} <= right.results("pass").keys()

        wrong = isoloss("check", f"{root}/examples/wrong_loop.py:train", "--seed", seed)
        assert wrong.status == 1
        assert {"accumulation/uneven-tokens-loss", "world/uneven-tokens-update"} <= wrong.results("fail").keys()
        assert wrong.causes().keys() == {"mean-of-means", "empty-batch-nan"}
        assert {"accumulation/equal-tokens-loss", "world/several-steps-update"} <= wrong.results("pass").keys()


def test_a_seed_decides_the_whole_report(isoloss, root):
    arguments = ("check", f"{root}/examples/wrong_loop.py:train", "--suite", "accumulation", "--cases", 2)
    first, second = (isoloss(*arguments, "--seed", 5) for _ in range(2))
    assert first.report == second.report
    assert first.report["seed"] == 5


def test_the_wrong_loop_keeps_the_weaker_promise(isoloss, root):
    run = isoloss("check", f"{root}/examples/wrong_loop.py:train", "--reduction", "batch-mean", "--cases", 2)
    assert run.status == 0
    assert run.results()["world/uneven-tokens-update"]["reduction"] == "batch-mean"
    assert run.results()["world/empty-batch-loss"]["verdict"] == "unsupported"
