"""Each failure expected here also happens in a plain script, without isoloss."""

SMALL = ("--cases", 1, "--max-world", 2)
PLAIN = {"split-loss", "split-update", "bool-value", "integer-value", "gradient-value", "scalar-value"}


def pipeline(run, verdict, variant=None):
    return {
        name.removeprefix("pipeline/"): result
        for name, result in run.results(verdict, variant).items()
        if name.startswith("pipeline/")
    }


def check_manual(run):
    assert "error" not in run.verdicts("manual")
    failed = pipeline(run, "fail", "manual")
    assert "the update is" in failed["mask-at-first"]["message"]
    assert "waiting" in failed["labels-at-first"]["message"]
    right = PLAIN | {"labels-at-readers", "mask-at-readers", "class-names", "class-names-float"}
    assert right <= pipeline(run, "pass", "manual").keys()


def check_traced(run):
    assert "error" not in run.verdicts("traced")
    failed = pipeline(run, "fail", "traced")
    assert "waiting" in failed["labels-at-first"]["message"]
    assert "waiting" in failed["labels-at-readers"]["message"]
    assert PLAIN | {"skip-connection"} <= pipeline(run, "pass", "traced").keys()


def test_torch_pipelining_drops_a_mask_given_to_the_first_rank(isoloss, long, environment):
    check_manual(isoloss("check", "torch-pipelining", "--variant", "manual", "--suite", "pipeline", *SMALL))
    if long:
        for python in ((), ("--python", environment("torch-2.14", "torch==2.14.0"))):
            run = isoloss("check", "torch-pipelining", *python)
            check_manual(run)
            check_traced(run)


def test_torch_pipelining_is_right_with_one_stage_and_replicas(isoloss):
    run = isoloss("check", "torch-pipelining", "--suite", "world", *SMALL)
    assert run.verdicts("manual") == run.verdicts("traced") == {"pass"}


def test_deepspeed_0_19_5_casts_and_deadlocks_by_class_name(isoloss, long, environment):
    python = environment("deepspeed-0.19.5", "deepspeed==0.19.5")
    run = isoloss("check", "deepspeed-pipeline", "--python", python, *(() if long else ("--suite", "pipeline", *SMALL)))
    assert "error" not in run.verdicts()
    failed = pipeline(run, "fail")
    assert failed.keys() == {"class-names", "float-value", "strided-value", "clipping", "ends"}
    assert failed["class-names"]["counterexample"]["case"]["pipeline"]["class_name"] == "GPT2ModelPipe"
    assert "waiting" in failed["float-value"]["message"]
    hung = pipeline(run, "hang")
    assert hung.keys() == {"class-names-float"}
    assert all(f"Rank {rank} is at" in hung["class-names-float"]["details"] for rank in (0, 1))
    assert PLAIN | {"labels-at-first", "tied-weights", "changing-shapes"} <= pipeline(run, "pass").keys()


def test_deepspeed_pipeline_is_right_with_one_stage_and_replicas(isoloss):
    run = isoloss("check", "deepspeed-pipeline", "--suite", "world", *SMALL)
    assert run.status == 0
    assert {"world/uneven-tokens-update", "world/short-window-update"} <= run.results("pass").keys()
