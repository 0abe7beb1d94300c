"""The ops that write in place, when something else holds the same memory."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from isoloss import ops

LABELS = torch.tensor([0, 2])
HOOKS = {
    "same": lambda: saved_tensors_hooks(lambda saved: saved, lambda saved: saved),
    "detached": lambda: saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    "offloaded": save_on_cpu,
}


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    def backward(context, upstream):
        return upstream * (1 - context.saved_tensors[0] ** 2)


def inputs():
    return torch.tensor([[1, 2, 3], [0.5, -1, 2]], requires_grad=True)


def assert_right(step, loss):
    """`step(x, loss of logits)` must give the same gradient with this loss as with torch's."""
    ours, torchs = inputs(), inputs()
    step(ours, loss).backward()
    step(torchs, lambda logits: F.cross_entropy(logits, LABELS)).backward()
    torch.testing.assert_close(ours.grad, torchs.grad)


@pytest.fixture(params=["cross_entropy", "vocab_parallel_cross_entropy"])
def in_place(request):
    with contextlib.ExitStack() as stack:
        if request.param != "cross_entropy":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield lambda logits: getattr(ops, request.param)(logits, LABELS, inplace_backward=True)


def test_inplace_backward_under_checkpointing(in_place):
    x = inputs()
    checkpoint(lambda x: in_place(x.tanh()), x, use_reentrant=False).backward()
    torch.testing.assert_close(x.grad[0], torch.tensor([-0.1498, 0.0124, 0.0018]), rtol=0, atol=1e-4)
    assert_right(lambda x, loss: checkpoint(loss, x.tanh(), use_reentrant=False), in_place)


@pytest.mark.parametrize("hooks", HOOKS.values(), ids=HOOKS)
def test_inplace_backward_wherever_a_hook_is(in_place, hooks):
    def around_all(x, loss):
        with hooks():
            return loss(x.tanh())

    def around_the_loss(x, loss):
        logits = x.tanh()
        with hooks():
            return loss(logits)

    def around(model):
        def step(x, loss):
            with hooks():
                logits = model(x)
            return loss(logits)

        return step

    def around_another_reader(x, loss):
        logits = x * 2
        with hooks():
            z_loss = logits.logsumexp(1).square().mean()
        return loss(logits) + z_loss

    def before_a_reentrant_checkpoint(x, loss):
        with hooks():
            logits = x.tanh()
        return checkpoint(loss, logits, use_reentrant=True)

    def on_a_view(x):
        logits = x * 1
        logits[:1].tanh_()
        return logits

    models = (torch.tanh, Tanh.apply, lambda x: x[None].tanh()[0], on_a_view)
    steps = (around_all, around_the_loss, around_another_reader, before_a_reentrant_checkpoint, *map(around, models))
    for step in steps:
        assert_right(step, in_place)


def test_a_checkpointed_body_leaves_the_head_its_saving(in_place):
    logits = checkpoint(torch.tanh, inputs(), use_reentrant=False) @ torch.eye(3)
    assert torch.autograd.grad(in_place(logits), logits)[0].data_ptr() == logits.data_ptr()


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, *HOOKS.values()], ids=["none", *HOOKS])
@pytest.mark.parametrize("tanh", [torch.tanh, Tanh.apply])
def test_no_op_takes_the_gradient_in_out_for_its_result(hooks, tanh):
    x = inputs()
    with hooks():
        needed, spare = tanh(x), x * 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needed.backward(ops.cross_entropy_and_grad(needed, LABELS, out=needed)[1])
    spare.backward(ops.cross_entropy_and_grad(spare, LABELS, out=spare)[1])
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x * 2, LABELS), x)[0])


def test_an_op_that_computes_its_result_again_lets_out_replace_it():
    x = inputs()
    logits = checkpoint(torch.tanh, x, use_reentrant=False)
    logits.backward(ops.cross_entropy_and_grad(logits, LABELS, out=logits)[1])
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x.tanh(), LABELS), x)[0])


def test_options_may_lie_in_the_memory_that_is_written():
    def options(source):
        return {"weight": source[0], "label_smoothing": 0.1, "normalizer": source[0, 1]}

    x = inputs().detach()
    want = ops.cross_entropy_and_grad(x, LABELS, grad_scale=x[0, 2], **options(x))
    out = x.clone()
    got = ops.cross_entropy_and_grad(out, LABELS, grad_scale=out[0, 2], out=out, **options(out))
    torch.testing.assert_close(got, want)
    out = x.clone()
    leaf = out.detach().requires_grad_()
    ops.cross_entropy(leaf, LABELS, inplace_backward=True, **options(out)).backward(out[0, 2])
    torch.testing.assert_close(leaf.grad, want[1])


@pytest.mark.parametrize("compiled", [False, True])
def test_one_tensor_as_the_gradient_of_two_parameters_is_unscaled_once(compiled):
    def unscale(gradients):
        return ops.unscale_check_norm(gradients, 1 / 1024).sum_of_squares

    biases = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    a, b = torch.autograd.grad((biases[0] + biases[1]) @ torch.tensor([3072.0, 4096.0]), biases)
    assert a is b
    squares = (torch.compile(unscale, fullgraph=True, backend="aot_eager") if compiled else unscale)([a, None, b])
    assert (a.tolist(), squares.item()) == ([3, 4], 2 * 25)


def test_sparse_gradients_are_unscaled_where_they_are():
    values = torch.tensor([2.0, 4.0, 8.0])
    coo = torch.sparse_coo_tensor([[0, 0, 1]], values, check_invariants=True)
    assert coo._values().data_ptr() == values.data_ptr()
    assert ops.unscale_check_norm([coo, values], 0.5).sum_of_squares == 25 + 21
    assert (coo.to_dense().tolist(), values.tolist()) == ([3, 4], [1, 2, 4])


@pytest.mark.parametrize("factor", [1e-50, 1e50])
def test_a_factor_that_float32_cannot_hold_is_refused(factor):
    with pytest.raises(ValueError, match=r"finite and positive in float32, but got 1e.50"):
        ops.unscale_check_norm([torch.ones(1)], factor)
