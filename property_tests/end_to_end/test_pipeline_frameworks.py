"""Each failure expected here also happens in a plain script, without isoloss."""

import pytest

pytestmark = pytest.mark.findings

SMALL = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)
SPLITS = {
    "accumulation/uneven-tokens-update",
    "world/uneven-tokens-update",
    "pipeline/split-loss",
    "pipeline/split-update",
}
PLAIN = {"bool-value", "integer-value", "gradient-value", "scalar-value"}


def pipeline(run, verdict, variant=None):
    return {
        name.removeprefix("pipeline/"): result
        for name, result in run.results(verdict, variant).items()
        if name.startswith("pipeline/")
    }


def only(*names):
    return [f"--property={name}" for name in ("*/uneven-tokens-update", *(f"pipeline/{name}" for name in names))]


def test_torch_pipelining_routes_no_keyword(isoloss, long, environment):
    quick = (*only("split-*", "labels-at-first", "mask-at-first"), *SMALL)
    for arguments in ((), ("--python", environment("torch-2.14", "torch==2.14.0"))) if long else (quick,):
        run = isoloss("check", "torch-pipelining", *arguments)
        assert "error" not in run.verdicts()
        manual, traced = pipeline(run, "fail", "manual"), pipeline(run, "fail", "traced")
        assert "the update is" in manual["mask-at-first"]["message"]
        for failure in (
            manual["labels-at-first"],
            traced["labels-at-first"],
            *([traced["labels-at-readers"]] if long else []),
        ):
            assert "waiting" in failure["message"]
        for variant in ("manual", "traced"):
            assert run.results("pass", variant).keys() >= SPLITS
            assert pipeline(run, "pass", variant).keys() >= PLAIN & pipeline(run, None, variant).keys()


def test_deepspeed_casts_and_deadlocks_by_class_name(isoloss, long, environment):
    quick = (*only("split-*", "class-names*", "float-value", "checkpointing"), *SMALL)
    for arguments in ((), ("--python", environment("deepspeed-0.19.5", "deepspeed==0.19.5"))) if long else (quick,):
        run = isoloss("check", "deepspeed-pipeline", *arguments)
        assert "error" not in run.verdicts()
        failed, hung = pipeline(run, "fail", ""), pipeline(run, "hang", "")
        assert "world/uneven-tokens-update" in run.causes("")["mean-of-means"]
        assert run.causes("token-count") == {}
        assert failed["class-names"]["counterexample"]["case"]["pipeline"]["class_name"] == "GPT2ModelPipe"
        assert failed["class-names"]["diagnosis"]["fault"] == "name-dependent"
        assert "waiting" in failed["float-value"]["message"]
        assert hung.keys() == {"class-names-float"}
        assert all(f"Rank {rank} is at" in hung["class-names-float"]["details"] for rank in (0, 1))
        assert run.results("pass", "token-count").keys() >= SPLITS
        assert "checkpointing" in pipeline(run, "unsupported" if "--python" in arguments else "pass")
        if long:
            assert failed.keys() == {"class-names", "float-value", "strided-value", "clipping", "ends"}
            assert PLAIN | {"labels-at-first", "tied-weights", "changing-shapes"} <= pipeline(run, "pass").keys()
