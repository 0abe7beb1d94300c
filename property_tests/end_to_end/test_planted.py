"""Every property catches a planted fault, and a fault fails only the properties that it breaks."""

EDGES = ("equal-tokens", "uneven-tokens", "empty-batch", "short-window", "several-steps", "any-split")


def names(edges, aspects=("loss", "update"), suites=("accumulation", "world")):
    return {f"{suite}/{edge}-{aspect}" for suite in suites for edge in edges for aspect in aspects}


FAILS = {
    "loss-summed": names(EDGES, ["loss"]),
    "count-before-shift": names(EDGES),
    "short-window-divisor": names(["short-window", "any-split"]),
    "empty-batch-nan": names(["empty-batch", "any-split"]),
    "replicas-diverge": names(EDGES, ["update"], ["world"]) | {"world/replicas-agree"},
}


def test_planted_faults_fail_their_properties(isoloss, root):
    variants = [f"--variant={name}" for name in FAILS]
    run = isoloss("check", f"{root}/property_tests/planted/faults.py:train", "--max-world", 2, *variants)
    for name, properties in FAILS.items():
        assert run.results("fail", name).keys() == properties, name
    assert set().union(*FAILS.values()) == run.results().keys()
