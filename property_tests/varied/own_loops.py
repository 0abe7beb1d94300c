"""Loops for `isoloss check --objective own`, with objectives, optimizers and data that the reference does not have."""

import copy
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def everywhere(value):
    dist.all_reduce(value := value.detach().clone())
    return value


def kept(batch):
    return batch["labels"][:, 1:] != -100


def logits_of(model, batch):
    return model(batch["input_ids"], batch["attention_mask"])[:, :-1]


def plain(model, batch):
    return F.cross_entropy(logits_of(model, batch).mT, batch["labels"][:, 1:], reduction="sum")


def with_z_loss(model, batch):
    return plain(model, batch) + 1e-2 * (logits_of(model, batch).logsumexp(-1).square() * kept(batch)).sum()


def run(case, loss=plain, count=lambda batch: kept(batch).sum(), optimizer=torch.optim.SGD, model=None, fault=""):
    model = nn.parallel.DistributedDataParallel(model or case.model())
    optimizer = optimizer(model.parameters(), lr=1e-3 * (case.world_size if fault == "rate" else 1))
    for window in case.windows():
        total, logged = everywhere(sum(map(count, window))).clamp(min=1e-3) / case.world_size, 0
        for batch in window:
            share = loss(model, batch) / (count(batch) * len(window) if fault == "mean" else total)
            (share * (len(window) if fault == "large" else 1)).backward()
            logged += share
        optimizer.step()
        optimizer.zero_grad()
        case.report(everywhere(logged) / case.world_size, model)


def adam(case):
    run(case, optimizer=torch.optim.AdamW)


def z_loss(case):
    run(case, with_z_loss)


def lora(case, fault=""):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    run(case, optimizer=torch.optim.AdamW, model=peft.inject_adapter_in_model(config, case.model()), fault=fault)


def distillation(case):
    teacher = copy.deepcopy(case.model()).requires_grad_(False)

    def loss(model, batch):
        wanted = (2 * logits_of(teacher, batch)).softmax(-1)
        return -((wanted * logits_of(model, batch).log_softmax(-1)).sum(-1) * kept(batch)).sum()

    run(case, loss)


def images():
    samples = [(torch.randn(2, 4, 4), label % 3) for label in range(50)]
    return (
        samples,
        torch.utils.data.default_collate,
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)),
    )


def classifier(case, fault="", model=None):
    weights = torch.tensor([0.5, 1, 3])
    loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], weights, reduction="sum")  # noqa: E731
    run(case, loss, lambda batch: weights[batch[1]].sum(), model=model, fault=fault)


def batch_norm(case):
    classifier(case, model=nn.Sequential(nn.BatchNorm2d(2), case.model()))


z_loss_too_large = functools.partial(run, loss=with_z_loss, fault="large")
lora_mean = functools.partial(lora, fault="mean")
class_weights_mean = functools.partial(classifier, fault="mean")
rate_for_each_rank = functools.partial(run, fault="rate")

# The function of --data, and the fault.
LOOPS = {
    "adam": ("", None),
    "z_loss": ("", None),
    "lora": ("", None),
    "distillation": ("", None),
    "classifier": ("images", None),
    "z_loss_too_large": ("", "not-divided"),
    "lora_mean": ("", "mean-of-means"),
    "class_weights_mean": ("images", "mean-of-means"),
    "batch_norm": ("images", "batch-coupled"),
}
