"""Tensor and context parallelism, and the frameworks that have an environment of their own."""

import subprocess

import pytest
from torch import nn

from isoloss import weights

pytestmark = pytest.mark.findings
long = pytest.mark.long

QUICK = ("--cases", 1, "--shrink-time", 0)


@pytest.fixture
def check(isoloss, environment):
    return lambda name, *arguments: isoloss("check", name, "--python", environment(name), *arguments)


def assert_scripts_show_it(run, folder, python):
    """Each variant that fails has a script that runs alone, without the shims that the worker has installed."""
    failures = [each for each in run.report["results"] if each["verdict"] == "fail"]
    assert failures
    for variant in {each["variant"] for each in failures}:
        scripts = [folder / each["repro"] for each in failures if each["variant"] == variant]
        alone = [each for each in scripts if '"isoloss"' not in each.read_text()]
        assert alone, variant
        done = subprocess.run([python / "bin/python", alone[0]], cwd=folder, capture_output=True, text=True)
        assert (done.returncode, "observed" in done.stdout) == (1, True), done.stderr


def test_the_engine_passes_with_all_four_axes_at_once(isoloss):
    run = isoloss("check", "engine", "--variant", "in-process", "--suite", "mesh", "--max-world", 16)
    assert run.verdicts() == {"pass"}


def test_a_layer_that_the_loop_has_replaced_keeps_its_weights_name():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    weights.mark(model)
    model[0], model[1] = nn.Linear(1, 1, bias=False), nn.Sequential(model[1])
    assert {name: id(each) for name, each in weights._held_by(model)} == {
        "0.weight": id(model[0].weight),
        "1.weight": id(model[1][0].weight),
    }


@pytest.mark.parametrize(
    ("positions", "words"), [("slice(2)", "a vector of int64"), ("torch.arange(2)", "each position")]
)
def test_positions_that_are_no_share_of_the_row_are_refused(isoloss, tmp_path, positions, words):
    (tmp_path / "loop.py").write_text(
        "import isoloss, torch\n@isoloss.subject(context=2)\ndef train(case):\n"
        f"    with case.mesh.holding(case.model(), {positions}):\n        pass\n"
    )
    run = isoloss("check", "loop.py:train", "--property", "mesh/context-loss", *QUICK)
    assert (run.status, words in run.out + run.err) == (3, True)


def test_a_missing_framework_says_how_to_get_it(isoloss):
    assert "`scripts/make-env verl`" in isoloss("list").out
    run = isoloss("check", "megatron")
    assert (run.status, "`scripts/make-env megatron`" in run.err) == (3, True)


def test_torch_tp_passes(isoloss, long):
    run = isoloss(
        "check", "torch-tp", *(() if long else ("--variant", "sequence", "--property", "mesh/c[lo][im]*", *QUICK))
    )
    assert run.status == 0
    assert run.results("pass", "sequence").keys() >= {"mesh/combined-update", "mesh/clipping"}


def test_several_calls_are_right_unless_the_schedule_scales(isoloss, root, tmp_path, long):
    variants = ["scale-grads", "zero-bubble-v"]
    variants += ["several-calls", "interleaved", "looped", "zero-bubble", "dual-pipe-v"] if long else []
    chosen = ("--property", "pipeline/split-update", *(f"--variant={each}" for each in variants), *QUICK)
    run = isoloss("check", "torch-pipelining", *chosen)
    assert run.causes("scale-grads") == {"divided-twice": {"pipeline/split-update"}}
    assert [run.verdicts(each) for each in variants[1:]] == [{"pass"}] * len(variants[1:])
    if long:
        shrunk = isoloss("check", "torch-pipelining", "--variant", "scale-grads", "--property", "pipeline/split-update")
        assert_scripts_show_it(shrunk, tmp_path, root / ".venv")


@long
def test_labels_for_the_model_never_reach_a_loss_of_logits(isoloss):
    variants = ("--variant", "scale-grads", "--variant", "interleaved")
    run = isoloss("check", "torch-pipelining", *variants, "--property", "pipeline/labels-*", *QUICK)
    assert run.verdicts("scale-grads") == {"unsupported"}
    assert "IndexError" not in run.out


def test_megatron_takes_a_mean_of_means_unless_the_loss_is_per_token(check, environment, tmp_path, long):
    run = check("megatron", *(() if long else ("--property", "accumulation/uneven-tokens-update", *QUICK)))
    assert run.causes("").keys() == {"mean-of-means"}
    assert run.verdicts("per-token") - {"unsupported"} == {"pass"}
    assert any("mapped to the CPU" in note for note in run.report["subjects"][0]["notes"])
    if long:
        assert run.verdicts("interleaved") == {"pass"}
        assert run.results("pass", "per-token").keys() >= {
            "mesh/combined-update",
            "mesh/clipping",
            "pipeline/tied-weights",
        }
        assert_scripts_show_it(run, tmp_path, environment("megatron"))


def test_torchtitan_is_right_on_a_mesh(check):
    run = check("torchtitan", "--variant", "", "--property", "mesh/tensor-*", *QUICK)
    assert run.verdicts() == {"pass"}


@long
def test_torchtitan_leaves_a_padded_shard_of_a_tied_weight_behind(check, environment, tmp_path):
    run = check("torchtitan")
    assert "error" not in run.verdicts()
    assert run.causes().keys() == {"tied-weights-apart"}
    assert "world/several-steps-loss" in run.results("fail", "")
    assert_scripts_show_it(run, tmp_path, environment("torchtitan"))


def test_verls_geo_mean_is_not_divided(check, environment, tmp_path, long):
    chosen = () if long else ("--variant", "", "--property", "accumulation/equal-tokens-update", *QUICK)
    run = check("verl", "--option", "loss_mode=geo_mean", *chosen)
    assert run.causes().keys() == {"not-divided"}
    if long:
        assert_scripts_show_it(run, tmp_path, environment("verl"))


@long
def test_each_loss_and_aggregation_of_verl(check, environment, tmp_path):
    run = check("verl")
    assert "error" not in run.verdicts()
    variants = {each["variant"] or "" for each in run.report["results"]}
    assert {each: set(run.causes(each)) for each in variants if run.causes(each)} == {
        "clip_cov": {"batch-coupled"},
        "kl_cov": {"batch-coupled"},
        "geo_mean": {"not-divided"},
        "seq-mean-token-sum-norm": {"mean-of-means"},
    }
    assert_scripts_show_it(run, tmp_path, environment("verl"))
    for seed in (1, 3):
        shrunk = check("verl", "--variant", "clip_cov", "--property", "world/*-tokens-*", "--seed", seed)
        assert shrunk.causes().keys() == {"batch-coupled"}
    options = ("--option", "loss_agg_mode=seq-mean-token-sum-norm", "--option", "loss_scale_factor=16")
    assert check("verl", *options, "--property", "*/uneven-tokens-*").verdicts() == {"pass"}


@long
@pytest.mark.parametrize(
    ("name", "option", "said"),
    [
        ("verl", "loss_mode=geomean", "geo_mean"),
        ("verl", "use_dynamic_bsz=true", "cannot be checked"),
        ("megatron", "num_layers=3", "cannot be checked"),
        ("megatron", "calculate_per_token_loss=yes", "true or false"),
    ],
)
def test_an_option_is_honoured_or_refused(check, name, option, said):
    run = check(name, "--option", option)
    assert (run.status, said in run.err) == (2, True)
