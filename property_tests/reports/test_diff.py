import json

import pytest


def failed(fault=None, **more):
    return {"verdict": "fail", "diagnosis": {"fault": fault, "message": "What happened."}} | more


def off_by(size, fault=None, kind="update"):
    return failed(fault, symptom={"kind": kind, "size": size})


def shown_on(case, error, fault=None, **more):
    """A wrong value as the first release reported it, without a symptom."""
    return (
        failed(fault, error=error, counterexample={"case": {"lr": case}, "expected": 2, "observed": 2 + error}) | more
    )


@pytest.fixture
def changes(isoloss, tmp_path):
    def run(old, new):
        status = isoloss("diff", old, new, "--json", "diff.json").status
        found = json.loads((tmp_path / "diff.json").read_text())
        assert (status == 1) == (found["regressions"] > 0)
        return status, [change["kind"] for change in found["changes"]]

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([{}], [{}], (0, [])),
        ([{}], [failed()], (1, ["new-failure"])),
        ([{}], [failed(known=True)], (1, ["new-failure"])),
        ([], [{"verdict": "hang"}], (1, ["new-failure"])),
        ([], [failed(known=True)], (0, ["new-coverage"])),
        ([failed("mean-of-means")], [failed("mean-of-means")], (0, [])),
        ([failed("mean-of-means")], [failed("not-divided")], (1, ["new-cause"])),
        ([failed()], [{"verdict": "hang"}], (1, ["new-cause"])),
        ([failed("mean-of-means")], [failed()], (1, ["new-cause"])),
        ([off_by(0.2)], [off_by(0.203)], (0, [])),
        ([off_by(0.2)], [off_by(0.2, "mean-of-means")], (0, [])),
        ([off_by(0.0004)], [off_by(0.0008)], (1, ["worse-failure"])),
        ([off_by(0.2)], [off_by("nan")], (1, ["worse-failure"])),
        ([off_by("nan")], [off_by("nan")], (0, [])),
        ([off_by(0.2)], [off_by(0.1)], (0, ["smaller-failure"])),
        ([off_by(0.2)], [off_by(None)], (3, ["cannot-tell"])),
        ([off_by(0.2)], [off_by(None, kind="raises TypeError")], (1, ["new-cause"])),
        ([off_by(0.2, "mean-of-means")], [off_by(1.4, "mean-of-means")], (1, ["worse-failure"])),
        ([off_by(0.001, "loss-low-precision")], [off_by(0.003, "loss-low-precision")], (0, [])),
        ([shown_on(1, 0.1)], [shown_on(1, 0.1, symptom={"kind": "loss", "size": 0.3})], (0, [])),
        ([shown_on(1, 0.1)], [shown_on(1, 0.4)], (1, ["worse-failure"])),
        ([shown_on(1, 0.1)], [shown_on(2, 0.1)], (3, ["cannot-tell"])),
        ([shown_on(1, 0.1, "mean-of-means")], [shown_on(2, 0.4, "mean-of-means")], (0, [])),
        ([shown_on(1, 0.1)], [failed(counterexample={"case": {"lr": 1}})], (1, ["new-cause"])),
        ([{"verdict": "error"}], [{"verdict": "error"}], (3, ["cannot-tell"])),
        ([failed()], [{}], (0, ["fixed"])),
        ([{}], [], (1, ["lost-coverage"])),
        ([{}], [{"verdict": "error"}], (1, ["lost-coverage"])),
        ([failed()], [{"verdict": "unsupported"}], (1, ["lost-coverage"])),
        ([failed(reduction="token-mean")], [{"reduction": "batch-mean"}], (1, ["lost-coverage"])),
        ([{"verdict": "unsupported"}], [], (0, [])),
        ([{"variant": "a"}, {"variant": "b"}], [{"variant": "b"}, {"variant": "a"}], (0, [])),
        ([{"error": 0.1, "tolerance": 1}], [{"error": 0.15, "tolerance": 1}], (0, [])),
        ([{"error": 0.1, "tolerance": 1}], [{"error": 0.8, "tolerance": 1}], (0, ["nearer-tolerance"])),
    ],
)
def test_results(changes, saved, old, new, expected):
    assert changes(saved("old.json", *old), saved("new.json", *new)) == expected


def test_a_partial_report_tells_only_what_it_reached(isoloss, changes, saved):
    other = failed(property="world/other")
    whole, partial = saved("whole.json", {}, other), saved("partial.json", {}, partial=True)
    for pair in ((whole, partial), (partial, whole), (partial, partial)):
        assert changes(*pair) == (3, ["cannot-tell"])
    assert isoloss("diff", partial, whole).out.endswith("\ncannot tell whether anything regressed\n")
    assert changes(whole, saved("worse.json", failed(), partial=True)) == (1, ["new-failure", "cannot-tell"])


def rows(ours, peer, noise=0.01, **more):
    row = {"name": "loss", "noise": noise}
    return [
        row | {"contender": "ours", "role": "ours", "seconds": ours, "ratio_to_best_peer": peer / ours} | more,
        row | {"contender": "eager", "role": "peer", "seconds": peer},
    ]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (rows(3, 24), (0, [])),  # a slower machine
        (rows(1.5, 8), (1, ["slower"])),
        (rows(1.5, 8, noise=0.2), (0, [])),
        (rows(0.5, 8), (0, ["faster"])),
        (rows(1, 8, correct=False), (1, ["new-failure"])),
        ([], (1, ["lost-coverage"])),
    ],
)
def test_benchmarks(changes, saved, new, expected):
    assert changes(saved("old.json", benchmarks=rows(1, 8)), saved("new.json", benchmarks=new)) == expected


def test_versions_and_causes_are_shown(isoloss, saved):
    old, new = ([{"name": "ddp", "versions": {"torch": each}}] for each in ("2.15", "2.16"))
    files = saved("old.json", {}, subjects=old), saved("new.json", failed("world-factor"), subjects=new)
    for flags in ((), ("--markdown", "-")):
        run = isoloss("diff", *files, *flags)
        assert "torch: 2.15 -> 2.16" in run.out
        assert "Cause: world-factor" in run.out


def test_a_report_to_read_is_not_overwritten(isoloss, saved):
    assert isoloss("diff", saved("a.json"), saved("b.json"), "--json", "./a.json").status == 2


def test_100000_results(changes, saved):
    results = [{"subject": f"subject-{i}"} for i in range(100_000)]
    new = [*results[:0:-1], results[0] | failed()]
    assert changes(saved("old.json", *results), saved("new.json", *new)) == (1, ["new-failure"])
