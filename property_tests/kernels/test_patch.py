"""A patched model gives the loss and the gradient of the unpatched one, or is refused."""

import copy
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from isoloss import ops

SMALL = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "Llama": {},
    "Qwen3": {"tie_word_embeddings": True},
    "Gemma2": {"final_logit_softcapping": 3.0},
    "Cohere": {"logit_scale": 0.3},
    "Granite": {"logits_scaling": 3.0},
    "Mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4},
    "Phi": {},  # whose head has a bias
}
IDS = torch.randint(3, 67, (3, 9), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "labels": IDS.masked_fill(IDS % 3 == 0, -100)}


def new(family="Llama"):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SMALL | FAMILIES.get(family, {}))
    return getattr(transformers, f"{family}ForCausalLM")(config).train()


def result_of(model, **more):
    output = model(**BATCH | more)
    (3 * output.loss).backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    return output, torch.cat([getattr(each, "full_tensor", each.clone)().flatten() for each in gradients])


def assert_alike(patched, plain, tolerance=1e-5, is_fused=True, **more):
    (output, gradient), (right, right_gradient) = result_of(patched, **more), result_of(plain, **more)
    assert (output.logits is None) == is_fused
    assert output.loss.item() == pytest.approx(right.loss.item(), rel=tolerance)
    assert gradient.dist(right_gradient) <= tolerance * right_gradient.norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("more", [{}, {"num_items_in_batch": torch.tensor(50)}], ids=["mean", "of-step"])
def test_the_gradient_is_the_unpatched_one(family, more):
    assert_alike(ops.patch(new(family)), new(family), **more)


def test_shifted_labels_autocast_and_compile():
    assert_alike(ops.patch(new()), new(), shift_labels=IDS.flip(1))
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(ops.patch(new("Gemma2")), new("Gemma2"), tolerance=3e-2)
    assert_alike(torch.compile(ops.patch(new("Cohere")), backend="aot_eager", fullgraph=True), new("Cohere"))


def test_all_else_stays_as_it_was(tmp_path):
    model, plain = new(), new()
    model.model.norm.eval()
    state = torch.get_rng_state()
    assert ops.patch(ops.patch(model)) is model
    assert (model.training, model.model.norm.training, torch.get_rng_state().equal(state)) == (True, False, True)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_alike(copied, new())
    assert model(IDS).logits.equal(plain(IDS).logits)
    assert model(**BATCH, return_dict=False)[1].equal(plain(IDS).logits)
    assert model.eval()(**BATCH).logits.equal(plain(IDS).logits)
    assert model.generate(IDS, max_new_tokens=3).equal(plain.generate(IDS, max_new_tokens=3))
    model.save_pretrained(tmp_path)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(plain)


def with_lora(model, *targets):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    )


def test_peft_before_or_after():
    assert_alike(ops.patch(with_lora(new(), "q_proj")), with_lora(new(), "q_proj"))
    assert_alike(with_lora(ops.patch(new()), "q_proj"), with_lora(new(), "q_proj"))
    with pytest.warns(UserWarning, match="takes its own loss"):
        assert_alike(with_lora(ops.patch(new()), "lm_head"), with_lora(new(), "lm_head"), is_fused=False)


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize("has_own_unit", [True, False])
def test_fsdp2(is_patched_first, has_own_unit):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = ops.patch(new()) if is_patched_first else new()
        for module in (*model.model.layers, *[model.lm_head] * has_own_unit, model):
            fully_shard(module)
        shards = list(map(id, model.parameters()))
        assert list(map(id, ops.patch(model).parameters())) == shards
        assert_alike(model, new())
    finally:
        dist.destroy_process_group()


def smoothed(model):
    def loss(logits, labels, **_):
        rows, targets = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(rows, targets, label_smoothing=0.01)

    model.loss_function = loss
    return model


def hooked(model):
    model.register_forward_hook(lambda _model, _inputs, output: output.logits.clamp_(max=1) is None or None)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: smoothed(new()), "on a trial batch, the model's own loss is"),
        (lambda: hooked(new()), "no more to its logits than scale and softcap"),
        (lambda: with_lora(new(), "lm_head"), "must be a plain nn.Linear"),
        (lambda: new().to("meta"), "on the meta device"),
        (lambda: torch.nn.Linear(1, 1), "must be a causal language model"),
        (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)), "isoloss.ops.patch: "),
    ],
)
def test_a_model_with_another_loss_is_refused_and_unchanged(build, reason):
    model = build()
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=reason):
        ops.patch(model)
    assert list(map(type, model.modules())) == classes


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.parametrize(("name", "faults"), [("LlamaForCausalLM", set()), ("GPT2LMHeadModel", {"count-before-shift"})])
def test_check_and_watch_give_the_unpatched_verdicts(isoloss, watch, root, tmp_path, name, faults):
    (tmp_path / "mine.py").write_text(
        "import isoloss.ops, transformers\n"
        f"def plain(): return transformers.{name}(transformers.{name}.config_class(**{SMALL}))\n"
        "def patched(): return isoloss.ops.patch(plain())\n"
    )
    chosen = ("hf-trainer", "--variant", "training", "--suite", "accumulation", "--cases", 1, "--shrink-time", 0)
    script = ("python", root / "property_tests/watched/with_trainer.py", name)
    for plain, patched in (
        [isoloss("check", *chosen, "--model", f"mine.py:{each}") for each in ("plain", "patched")],
        [watch(*script), watch(*script, "patched=true")],
    ):
        assert (patched.status, patched.faults()) == (plain.status, plain.faults())
        assert faults <= patched.faults()
        assert patched.results("fail").keys() == plain.results("fail").keys()
