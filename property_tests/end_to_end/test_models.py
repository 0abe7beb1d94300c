import json
import textwrap

import huggingface_hub.constants
import pytest
import torch

from isoloss.errors import SetupError, Unsupported
from isoloss.models import hugging_face, prepared
from isoloss.worker import oracle

QUICK = ("--cases", 1, "--shrink-time", 0, "--max-world", 2)
EQUAL = ("--property", "accumulation/equal-tokens-*")

MODELS = """
import torch
from torch import nn

class Bigram(nn.Module):
    def __init__(self, vocab_size=20, width=8, change=lambda hidden: hidden):
        super().__init__()
        self.vocab_size, self.change = vocab_size, change
        self.embed, self.dropout = nn.Embedding(vocab_size, width), nn.Dropout(0.5)
        self.head, self.unused = nn.Linear(width, vocab_size), nn.Linear(2, 2)

    def forward(self, input_ids, attention_mask=None, labels=None):
        return self.head(self.change(self.dropout(self.embed(input_ids))))

def small(): return Bigram()
def large(): return Bigram(3000, 64)
def noisy(): return Bigram(change=lambda hidden: hidden + torch.randn_like(hidden))
def across_rows(): return Bigram(change=lambda hidden: hidden + 0.1 * len(hidden))
def across_padding(): return Bigram(change=lambda hidden: hidden - hidden.mean(1, keepdim=True))
def infinite(): return Bigram(change=lambda hidden: hidden / 0)
def no_vocabulary(): return nn.Linear(2, 2)
def no_module(): return 3
def raises(): raise ValueError("no such checkpoint")
"""

MEAN_OF_MEANS = """
import torch
import isoloss

@isoloss.subject(max_world=1)
def train(case):
    model = case.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for window in case.windows():
        means = [case.losses(model(batch["input_ids"], batch["attention_mask"]), batch)["loss"] for batch in window]
        loss = sum(means) / len(means)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        case.report(loss, model)
"""

COUNTING = """
import torch
import isoloss

@isoloss.subject(variant="0", model="hf", max_world=1)
@isoloss.subject(variant="1", model="hf", max_world=1)
def train(case):
    model = case.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for window in case.windows():
        count = sum((batch["labels"][:, int(case.variant) :] != -100).sum() for batch in window)
        loss = sum(model(**batch).loss * (batch["labels"] != -100).sum() for batch in window) / count
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        case.report(loss, model)
"""

NO_FIRST_LABEL = """
import torch
from torch.nn.utils.rnn import pad_sequence

def collate(samples):
    batch = {
        key: pad_sequence([torch.tensor(each[key]) for each in samples], True, -100 if key == "labels" else 0)
        for key in samples[0]
    }
    batch["labels"][:, 0] = -100
    return batch
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(MODELS)
    return tmp_path / "own.py"


@pytest.fixture
def prepare(tmp_path):
    """The oracle's first task, without the seconds that starting a worker takes."""

    def run(name, style="hf", real_weights=False, trust_remote_code=False):
        models = {"folder": str(tmp_path), "real_weights": real_weights, "trust_remote_code": trust_remote_code}
        oracle._prepare(str(name), models, style)
        return prepared.find(models)

    return run


@pytest.mark.parametrize(
    ("name", "shifts", "has_decoder"),
    [
        ("LlamaForCausalLM", True, False),
        ("MixtralForCausalLM", True, False),
        ("GPT2DoubleHeadsModel", True, False),
        ("BertForMaskedLM", False, False),
        ("BartForCausalLM", False, False),
        ("T5ForConditionalGeneration", False, True),
    ],
)
def test_each_kind_of_class_is_shrunk_and_its_convention_found(prepare, name, shifts, has_decoder):
    left = prepare(name)
    assert (left.inputs.shifts, bool(left.inputs.decoder), left.sample_size) == (shifts, has_decoder, None)
    assert type(left.model()).__name__ == name
    sample = left.inputs.translate({"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]})
    assert [label != -100 for label in sample["labels"]] == [True, shifts]


@pytest.mark.parametrize(
    ("function", "style", "reason"),
    [
        ("noisy", "plain", "another result each time"),
        ("across_rows", "plain", "other samples"),
        ("across_padding", "plain", "padding after it"),
        ("infinite", "plain", "not finite"),
        ("small", "hf", "returns its own loss"),
    ],
)
def test_a_model_without_a_trustworthy_reference_is_turned_down(prepare, own, function, style, reason):
    with pytest.raises(Unsupported, match=reason):
        prepare(f"{own}:{function}", style)


def test_an_auxiliary_loss_is_turned_down(prepare, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bamba", "z_loss_coefficient": 0.1}))
    with pytest.raises(Unsupported, match="not the mean cross-entropy"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("config", "style", "weights"),
    [
        ({}, "hf", {"router_aux_loss_coef": 0.1}),
        ({"output_router_logits": True, "router_aux_loss_coef": 0.5}, "hf", {"router_aux_loss_coef": 0.5}),
        ({"output_router_logits": True, "router_aux_loss_coef": 0.0}, "hf", {}),
        ({}, "plain", {}),
    ],
)
def test_a_router_loss_is_on_if_it_has_weight(prepare, tmp_path, config, style, weights):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"} | config))
    assert prepare(tmp_path, style).router_weights == weights


@pytest.mark.parametrize(
    ("name", "config", "task", "input_name"),
    [
        ("LlamaForSequenceClassification", {"model_type": "llama"}, "class", "input_ids"),
        ("LlamaForSequenceClassification", {"model_type": "llama", "num_labels": 1}, "scores", "input_ids"),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, "tags", "input_ids"),
        ("BertForTokenClassification", {}, "token-classes", "input_ids"),
        ("BertForQuestionAnswering", {}, "span", "input_ids"),
        ("ViTForImageClassification", {"model_type": "vit"}, "class", "pixel_values"),
        ("Wav2Vec2ForSequenceClassification", {"model_type": "wav2vec2"}, "class", "input_values"),
    ],
)
def test_a_folder_with_a_classifier_gets_its_task(prepare, tmp_path, name, config, task, input_name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": [name]} | config))
    left = prepare(tmp_path)
    assert (type(left.model()).__name__, left.inputs.task, left.inputs.name) == (name, task, input_name)
    with pytest.raises(Unsupported, match="takes the next-token loss"):
        prepare(tmp_path, "plain")


def test_a_hybrid_keeps_each_kind_of_layer(prepare):
    kinds = {type(module).__name__ for module in prepare("JambaForCausalLM").model().modules()}
    assert kinds >= {"JambaAttentionDecoderLayer", "JambaMambaDecoderLayer", "JambaSparseMoeBlock", "JambaMLP"}


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertLMHeadModel"])
def test_a_folder_is_built_as_the_class_that_it_names(prepare, tmp_path, name):
    config = {"model_type": "bert", "architectures": [name], "is_decoder": name == "BertLMHeadModel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert type(prepare(tmp_path).model()).__name__ == name


@pytest.mark.parametrize("name", ["BertForMultipleChoice", "LlamaModel", "MyOwnLlama"])
def test_no_other_class_stands_in_for_a_folders_own(prepare, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": [name]}))
    with pytest.raises(SetupError, match=f"is a {name}, and only"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("RobertaForMaskLM", "give RobertaForMaskedLM"),
        ("./nowhere", "no folder with a config.json"),
        ("{own}", "write FILE.py:NAME"),
        ("{own}:absent", "it defines: Bigram"),
        ("{own}:no_module", "must return an nn.Module"),
        ("{own}:no_vocabulary", "needs an attribute vocab_size"),
        ("{own}:raises", "no such checkpoint"),
    ],
)
def test_a_wrong_name_gets_its_remedy(prepare, own, name, remedy):
    with pytest.raises(SetupError, match=remedy):
        prepare(name.format(own=own), "plain")


def test_a_folder_keeps_its_weights_only_when_asked(prepare, tmp_path):
    saved = prepare("GPT2LMHeadModel").model()
    saved.lm_head.weight.detach().mul_(0.5)
    saved.save_pretrained(tmp_path / "saved")
    assert torch.equal(prepare(tmp_path / "saved", real_weights=True).model().lm_head.weight, saved.lm_head.weight)
    assert not torch.equal(prepare(tmp_path / "saved").model().lm_head.weight, saved.lm_head.weight)


def test_a_hub_id_downloads_only_its_configuration(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert type(prepare("distilbert/distilgpt2").model()).__name__ == "GPT2LMHeadModel"
    assert [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


@pytest.mark.long
def test_a_hub_id_runs_with_its_real_weights(isoloss, tmp_path):
    # Trainer counts GPT-2's first label, and diagnosing that at this size takes minutes.
    (tmp_path / "collator.py").write_text(NO_FIRST_LABEL)
    model = ("--model", "distilbert/distilgpt2", "--real-weights")
    run = isoloss("check", "hf-trainer", *model, "--option", "collator=collator.py:collate", *EQUAL, *QUICK)
    assert "the weights of distilbert/distilgpt2: 81,912,576 parameters" in run.out
    assert run.verdicts() == {"pass"}


def test_remote_code_runs_only_when_asked(isoloss, prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, trace = tmp_path / "repository", tmp_path / "ran"
    folder.mkdir()
    classes = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.MyModel"}
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": classes}))
    source = f"""
        from transformers import LlamaConfig, LlamaForCausalLM
        open({str(trace)!r}, "w").close()
        class MyConfig(LlamaConfig):
            model_type = "mine"
        class MyModel(LlamaForCausalLM):
            config_class = MyConfig
    """
    (folder / "mine.py").write_text(textwrap.dedent(source))
    with pytest.raises(SetupError, match="add --trust-remote-code"):
        prepare(folder)
    assert not trace.exists()
    run = isoloss("check", "ddp", "--model", folder, "--trust-remote-code", "--property", "world/uneven-*", *QUICK)
    assert run.verdicts() == {"pass"}
    assert "MyModel" in run.out
    assert trace.exists()


def test_a_sampled_model_shows_a_mean_of_means_and_passes_a_right_loop(isoloss, own, tmp_path):
    (tmp_path / "loop.py").write_text(MEAN_OF_MEANS)
    run = isoloss("check", "loop.py:train", "ddp", "--model", f"{own}:large", "--property", "*-tokens-*", *QUICK)
    assert "values of each tensor compared" in run.out
    verdicts = {(each["subject"], each["property"]): each["verdict"] for each in run.report["results"]}
    assert {verdict for (subject, _), verdict in verdicts.items() if subject == "ddp"} == {"pass"}
    for side in ("loss", "update"):
        assert verdicts["ddp", f"world/uneven-tokens-{side}"] == "pass"
        assert verdicts["loop.py:train", f"accumulation/equal-tokens-{side}"] == "pass"
        assert verdicts["loop.py:train", f"accumulation/uneven-tokens-{side}"] == "fail"


@pytest.mark.findings
def test_trainer_counts_gpt2s_first_label_on_every_seed(isoloss, long):
    for seed in range(1, 6 if long else 2):
        run = isoloss("check", "hf-trainer", "--model", "GPT2LMHeadModel", "--seed", seed, *EQUAL, *QUICK)
        assert run.causes() == {"count-before-shift": run.results().keys()}


def test_shifting_the_labels_of_a_model_that_does_not_is_caught(isoloss, tmp_path):
    (tmp_path / "loop.py").write_text(COUNTING)
    run = isoloss("check", "loop.py:train", "--model", "BertForMaskedLM", *EQUAL, *QUICK)
    assert (run.verdicts("0"), run.verdicts("1")) == ({"pass"}, {"fail"})


@pytest.fixture
def transformers_5_17(environment):
    return environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0")


@pytest.mark.findings
@pytest.mark.long
def test_trainer_5_17_multiplies_robertas_loss_by_the_accumulation_count(isoloss, transformers_5_17):
    run = isoloss("check", "hf-trainer", "--model", "RobertaForMaskedLM", "--python", transformers_5_17, *EQUAL, *QUICK)
    assert run.status == 1
    for side in ("loss", "update"):
        found = run.results("fail")[f"accumulation/equal-tokens-{side}"]["counterexample"]
        steps = found["case"]["accumulation_steps"]
        assert steps > 1
        assert run.results()[f"accumulation/equal-tokens-{side}"]["diagnosis"]["fault"] == "not-divided"
        assert found["observed"] == pytest.approx(steps * found["expected"], rel=1e-4)


@pytest.mark.findings
def test_most_architectures_are_judged_and_the_rest_have_reasons(isoloss, prepare, long, request):
    if not long:
        for name in [each for each in hugging_face.architectures() if each.endswith("LM")][::40]:
            assert type(prepare(name).model()).__name__ == name
        return
    run = isoloss("check", "hf-trainer", "--model", "all", "--python", request.getfixturevalue("transformers_5_17"))
    results = run.report["results"]
    judged = {each["model"] for each in results if each["verdict"] in ("pass", "fail")}
    failed = {each["model"] for each in results if each["verdict"] == "fail"}
    assert len(judged) >= 180
    assert all(each["message"] for each in results if each["model"] not in judged)
    assert failed >= {"RobertaForMaskedLM", "T5ForConditionalGeneration"}
    assert "LlamaForCausalLM" in judged - failed
    assert "FNetForMaskedLM" in {each["model"] for each in results} - judged
