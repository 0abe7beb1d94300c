"""with_trainer.py MODEL [FIELD=JSON...] trains a small model with Hugging Face Trainer, and its default clipping."""

import json
import sys

import torch
import transformers

name, fields = sys.argv[1], {key: json.loads(value) for key, value in (each.split("=", 1) for each in sys.argv[2:])}
is_patched = fields.pop("patched", False)
torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
if "/" in name:
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
else:
    model = getattr(transformers, name)(getattr(transformers, name).config_class(**sizes, initializer_range=0.3))
if is_patched:
    import isoloss.ops

    isoloss.ops.patch(model)


def sample():
    ids, kept = torch.randint(3, 64, (12,)), torch.arange(12) < torch.randint(4, 13, ())
    labels = ids[0] % 2 if "Classification" in name else ids.where(kept, -100)
    return {"input_ids": ids, "attention_mask": kept.long(), "labels": labels}


usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "logging_steps": 1, "num_train_epochs": 1}
arguments = transformers.TrainingArguments(
    "trained", use_cpu=True, report_to="none", save_strategy="no", **usual | fields
)
transformers.Trainer(model, arguments, train_dataset=[sample() for _ in range(52)]).train()
