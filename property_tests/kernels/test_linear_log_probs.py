import pytest
import torch
import torch.nn.functional as F

from isoloss import ops


def problem(dtype=torch.float32, rows=70, seed=0):
    random = torch.Generator().manual_seed(seed)
    hidden, weight, bias = (torch.randn(shape, generator=random).to(dtype) for shape in ((2, rows, 8), (53, 8), (53,)))
    labels = torch.randint(53, (2, rows), generator=random)
    return hidden, weight, bias, labels.masked_fill(labels % 4 == 0, -100), torch.randn(2, 2, rows, generator=random)


def exact(hidden, weight, labels, *, bias, temperature, entropy):
    policy = torch.distributions.Categorical(logits=F.linear(hidden, weight, bias) / temperature)
    results = [each * (labels != -100) for each in (policy.log_prob(labels.clamp(min=0)), policy.entropy())]
    return results if entropy else results[0]


def results_of(function, hidden, weight, bias, labels, upstream, **options):
    leaves = [each.clone().requires_grad_() for each in (hidden, weight, bias)]
    output = function(*leaves[:2], labels, bias=leaves[2], **options)
    outputs = output if options["entropy"] else [output]
    loss = sum((each * factor).sum() for each, factor in zip(outputs, upstream, strict=False))
    return [*outputs, *torch.autograd.grad(loss, leaves)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("temperature", "entropy"), [(1.0, False), (0.7, False), (1.0, True), (1.6, True)])
def test_values_and_gradients_are_those_of_float64(dtype, temperature, entropy):
    *floats, labels, upstream = problem(dtype)
    options = {"temperature": temperature, "entropy": entropy}
    right = results_of(exact, *(each.double() for each in floats), labels, upstream, **options)
    floats[0][labels == -100] = torch.nan
    got = results_of(
        ops.linear_token_log_probs, *floats, labels, upstream, **options, chunk_rows=40, product_dtype=torch.float32
    )
    assert [each.dtype for each in got] == [torch.float32] * (1 + entropy) + [dtype] * 3
    for each, want in zip(got, right, strict=True):
        assert each.dist(want) <= max(2e-6, torch.finfo(each.dtype).eps) * want.norm()


def test_a_masked_class_has_no_part_in_the_entropy():
    hidden, weight, bias, labels, upstream = problem()
    options = {"temperature": 2.0, "entropy": True}
    right = results_of(exact, hidden, weight[1:], bias[1:], labels.where(labels < 0, labels - 1), upstream, **options)
    bias[0] = -torch.inf
    got = results_of(ops.linear_token_log_probs, hidden, weight, bias, labels, upstream, **options)
    torch.testing.assert_close(got[:3], right[:3], atol=1e-5, rtol=1e-5)
    assert not got[3][0].any()


def test_it_compiles_follows_autocast_and_keeps_no_logits():
    hidden, weight, _, labels, upstream = inputs = problem()
    options = {"temperature": 0.5, "entropy": True}
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        eager = results_of(ops.linear_token_log_probs, *inputs, **options)
    assert max(sizes) == hidden.numel() < labels.numel() * len(weight)
    compiled = torch.compile(ops.linear_token_log_probs, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results_of(compiled, *inputs, **options), eager)
    rounded = results_of(ops.linear_token_log_probs, *problem(torch.bfloat16)[:3], labels, upstream, **options)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(results_of(ops.linear_token_log_probs, *inputs, **options)[:2], rounded[:2])


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"temperature": 0}, "temperature must be positive"),
        ({"labels": torch.full((2, 70), 53)}, r"labels must be in \[0, 53\) or equal -100, but labels\[0, 0\] is 53"),
        (
            {"labels": torch.zeros(2, 69, dtype=torch.long)},
            r"labels must have the shape \[2, 70\] .* but got \[2, 69\]",
        ),
        ({"head_weight": torch.zeros(53, 8).half()}, "head_weight must be Float like hidden"),
    ],
)
def test_bad_input_is_named(changed, said):
    hidden, weight, _, labels, _ = problem()
    with pytest.raises((IndexError, TypeError, ValueError), match=f"linear_token_log_probs: .*{said}"):
        ops.linear_token_log_probs(
            **{"hidden": hidden, "head_weight": weight, "labels": labels, "entropy": True} | changed
        )
