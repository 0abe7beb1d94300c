"""The C++ reference and the PyTorch case model, each beside the real LlamaForCausalLM."""

import json
import subprocess

import pytest
import torch

from isoloss.hf_model import llama
from isoloss.model import CaseModel, Config
from isoloss.native import native_file


@pytest.mark.parametrize("variant", ["untied", "tied"])
def test_reference_is_a_llama(variant):
    step = json.loads(subprocess.check_output([native_file("print_reference_step")]))[variant]
    config = Config(vocab_size=11, hidden_size=8, intermediate_size=12, layers=2, heads=2, tied=variant == "tied")
    real = llama(config).double()
    assert dict(real.named_parameters()).keys() == step["weights"].keys()
    for name, parameter in real.named_parameters():
        parameter.data.copy_(torch.tensor(step["weights"][name]).view_as(parameter))
    input_ids, labels = (torch.tensor(step[key]).long().view(3, 5) for key in ("input_ids", "labels"))
    mask = input_ids != 0

    output = real(input_ids=input_ids, attention_mask=mask, labels=labels)
    output.loss.backward()

    # Llama computes its norms and its loss in fp32, whatever its dtype.
    close = {"rtol": 1e-5, "atol": 5e-6, "check_dtype": False}
    assert output.loss.item() == pytest.approx(step["loss"], rel=1e-6)
    torch.testing.assert_close(torch.tensor(step["logits"]).view(3, 5, -1)[mask], output.logits[mask], **close)
    for name, parameter in real.named_parameters():
        torch.testing.assert_close(torch.tensor(step["gradient"][name]).view_as(parameter), parameter.grad, **close)

    plain = CaseModel(config)
    plain.load_state_dict(real.state_dict())
    torch.testing.assert_close(plain(input_ids, mask), torch.tensor(step["logits"]).view(3, 5, -1), **close)
