"""The Python ops: their registration, and their use in real training. The C++ tests hold the maths."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from isoloss import ops

OPS = torch.ops.isoloss


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).requires_grad_()


def samples():
    torch.manual_seed(0)
    labels = torch.tensor([[1, -100, 6], [0, 3, 2]])
    options = {"weight": torch.rand(7), "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "shift": True}
    ids, response = labels.abs(), labels > 0
    scaler = torch.tensor(8.0), torch.tensor(0, dtype=torch.int32), torch.tensor(True)
    return [
        (OPS.cross_entropy, (tensor(2, 3, 7), labels), {}),
        (OPS.cross_entropy, (tensor(2, 3, 7), labels), options | {"reduction": "none"}),
        (OPS.cross_entropy, (tensor(2, 3, 7), labels), {"normalizer": torch.tensor(9)}),
        (OPS.token_log_probs, (tensor(2, 3, 7), labels), {}),
        (OPS.cross_entropy_and_grad, (tensor(2, 3, 7).detach(), labels, 2.0, None), options),
        (OPS.cross_entropy_and_grad_out, (torch.ones(2, 3, 7), torch.randn(2, 3, 7), labels, 2.0, None), {}),
        (OPS.linear_cross_entropy, (tensor(2, 3, 4), tensor(7, 4), labels, tensor(7)), options),
        (OPS.linear_cross_entropy, (tensor(2, 3, 4), tensor(7, 4).detach(), labels), {"reduction": "none"}),
        (OPS.linear_token_log_probs, (tensor(2, 3, 4), tensor(7, 4), labels, tensor(7), 0.7), {}),
        (OPS.ppo_actor_loss, (tensor(2, 3), torch.randn(2, 3), torch.randn(2, 3), response), {}),
        (OPS.ppo_critic_loss, (tensor(2, 3), torch.randn(2, 3), torch.randn(2, 3), response), {}),
        (OPS.pairwise_reward_loss, (ids, ids + 1, tensor(2, 3), tensor(2, 3), 100), {}),
        (OPS.unscale_check_norm, ([torch.randn(5), torch.randn(3).half()], torch.tensor(0.5)), {}),
        (OPS.update_scale, (*scaler, 2.0, 0.5, 10), {}),
    ]


@pytest.mark.parametrize(("op", "arguments", "options"), samples(), ids=lambda each: getattr(each, "__name__", ""))
def test_opcheck(op, arguments, options):
    assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}


def test_a_step_compiles_whole_and_once():
    def step(hidden, weight, labels, count):
        logits = hidden @ weight.T
        fused, gradient = ops.cross_entropy_and_grad(logits, labels, grad_scale=2.0)
        return (
            ops.cross_entropy(logits * 2, labels, shift=True, normalizer=count, inplace_backward=True)
            + ops.linear_cross_entropy(hidden, weight, labels, label_smoothing=0.1)
            + ops.ppo_actor_loss(ops.token_log_probs(logits, labels), hidden[..., 0], hidden[..., 1], labels > 2)
            + fused * gradient.abs().sum()
        )

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for length in (5, 9):
        inputs = tensor(2, length, 4, dtype=torch.float32), tensor(7, 4, dtype=torch.float32)
        arguments = *inputs, torch.randint(7, (2, length)), 3 * length
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            got = compiled(*arguments)
        want = step(*arguments)
        torch.testing.assert_close((got, *torch.autograd.grad(got, inputs)), (want, *torch.autograd.grad(want, inputs)))


def test_autocast_applies_to_the_head_and_the_loss_stays_fp32():
    hidden, weight = tensor(6, 4, dtype=torch.float32), tensor(7, 4, dtype=torch.float32)
    labels = torch.randint(7, (6,))
    with torch.autocast("cpu", torch.bfloat16):
        plain = ops.cross_entropy(F.linear(hidden, weight), labels)
        linear = ops.linear_cross_entropy(hidden, weight, labels, product_dtype=torch.bfloat16)
        want = F.cross_entropy(F.linear(hidden, weight).float(), labels)
    for loss in (plain, linear):
        torch.testing.assert_close(loss, want)
        torch.testing.assert_close(*(torch.autograd.grad(each, weight, retain_graph=True) for each in (loss, want)))


def in_a_flat_buffer(saved):
    return torch.cat([saved.new_zeros(1), saved.flatten()])[1:].view(saved.shape)


def transposed(saved):
    return saved.mT.contiguous().mT if saved.dim() > 1 else saved


@pytest.mark.parametrize("pack", [in_a_flat_buffer, transposed])
def test_saved_tensors_may_come_back_in_another_layout(pack):
    for op, arguments, options in samples():
        inputs = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
        if not inputs:
            continue
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            hooked = op(*arguments, **options)
        losses = [each[0] if isinstance(each, tuple) else each for each in (hooked, op(*arguments, **options))]
        torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), inputs) for loss in losses))


def test_the_ops_work_in_inference_mode():
    with torch.inference_mode():
        logits, labels = torch.zeros(2, 4), torch.zeros(2, dtype=torch.long)
        losses = [ops.cross_entropy(logits, labels), ops.linear_cross_entropy(logits, torch.ones(4, 4), labels)]
        losses.append(ops.cross_entropy_and_grad(logits, labels, out=logits)[0])
    torch.testing.assert_close(torch.stack(losses), torch.full((3,), 4.0).log())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda z, y: ops.cross_entropy(z, y + 7), IndexError, r"in \[0, 7\) or equal -100, but labels\[0\] is 7"),
        (lambda z, y: ops.cross_entropy(z, y[1:]), ValueError, r"cross_entropy: labels must have the shape \[3\]"),
        (lambda z, y: ops.cross_entropy(z, y.to("meta")), ValueError, "labels must be on cpu with logits"),
        (lambda z, y: ops.cross_entropy(z.double(), y), TypeError, "float32, bfloat16 or float16, but got Double"),
        (lambda z, y: ops.cross_entropy(z, y, reduction="avg"), ValueError, "mean, sum or none, but got 'avg'"),
        (lambda z, y: ops.cross_entropy(z, y, normalizer=-1), ValueError, "normalizer must be finite and positive"),
        (lambda z, y: ops.token_log_probs(z, y - 1), IndexError, r"token_log_probs: labels must be in"),
        (lambda z, y: ops.linear_cross_entropy(z, z.T, y), ValueError, r"head_weight must have the shape \[V, 7\]"),
        (lambda z, y: ops.linear_cross_entropy(z, z.half(), y), TypeError, "head_weight must be Float like hidden"),
        (lambda z, y: ops.ppo_actor_loss(z, z, z, z), TypeError, "ppo_actor_loss: response must be boolean"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.zeros(3, 7), torch.zeros(3, dtype=torch.long))


def test_more_than_2_to_the_31_elements():
    rows, vocab = 16_800, 128_256
    logits, labels = torch.zeros(rows, vocab, dtype=torch.bfloat16), torch.zeros(rows, dtype=torch.long)
    assert logits.numel() > 2**31
    logits[-1] = torch.randn(vocab)
    labels[-1] = vocab - 1
    exact = logits[-1].double().requires_grad_()
    want = F.cross_entropy(exact, labels[-1])
    losses, gradient = ops.cross_entropy_and_grad(logits, labels, reduction="none", out=logits)
    torch.testing.assert_close(losses[-1], want.float())
    torch.testing.assert_close(losses[:-1], torch.full((rows - 1,), float(vocab)).log())
    torch.testing.assert_close(gradient[-1].double(), torch.autograd.grad(want, exact)[0], rtol=2**-7, atol=0)


def test_distilgpt2_trains_on_the_same_curve(root, tmp_path, long):
    name, steps = "distilbert/distilgpt2", 20 if long else 4
    tokens = transformers.AutoTokenizer.from_pretrained(name)((root / "LICENSE").read_text()[2000:6000])["input_ids"]
    data = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(tokens[:320]).view(20, 16)]
    start = transformers.AutoModelForCausalLM.from_pretrained(name)

    def curve(**more):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, max_steps=steps, logging_steps=1, use_cpu=True, optim="sgd"
        )
        arguments.learning_rate, arguments.save_strategy, arguments.report_to = 0.02, "no", []
        trainer = transformers.Trainer(copy.deepcopy(start), arguments, train_dataset=data, **more)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    def theirs(out, labels, num_items_in_batch):
        return F.cross_entropy(out.logits[0, :-1], labels[0, 1:], reduction="sum") / num_items_in_batch

    def ours(out, labels, num_items_in_batch):
        return ops.cross_entropy(out.logits, labels, shift=True, normalizer=num_items_in_batch)

    want = curve(compute_loss_func=theirs)
    assert len(want) == steps
    torch.testing.assert_close(curve(compute_loss_func=ours), want, rtol=1e-4, atol=0)
