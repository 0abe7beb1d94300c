"""A right pipeline in small parts. It takes one micro-batch at a time through all stages and back."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import over_ranks
from torch.utils.checkpoint import checkpoint

PIPELINE = {"stages": 4, "schedules": "gpipe 1f1b", "features": "tied-stages checkpointing clipping"}


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Pipe:
    def __init__(self, case):
        self.case = case
        self.plan = case.pipeline
        model = case.model()
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.stages = self.plan.split(model)
        self.stage = self.stages[self.plan.stage]

    def send(self, values, stage):
        dist.send_object_list(
            [{name: (each.detach(), each.requires_grad) for name, each in values.items()}], self.plan.rank_of(stage)
        )

    def receive(self, stage):
        box = [None]
        dist.recv_object_list(box, self.plan.rank_of(stage))
        return {name: value.requires_grad_(needs_gradient) for name, (value, needs_gradient) in box[0].items()}

    def inputs(self, window):
        return [self.case.supplied(batch) for batch in window]

    def outgoing(self, inputs, outputs, reader):
        wanted = (*reader.reads, "labels") if reader.is_last else reader.reads
        return {name: value for name, value in (inputs | outputs).items() if name in wanted}

    def arguments(self, inputs, received):
        return received | inputs

    def forward(self, values):
        named = {name: values[name] for name in self.stage.reads if name in values}
        return checkpoint(self.stage, use_reentrant=False, **named) if self.plan.checkpoint else self.stage(**named)

    def gradient_for(self, value):
        return value.grad

    def micro_batch(self, inputs, targets):
        earlier, later = range(self.plan.stage), self.stages[self.plan.stage + 1 :]
        received = [self.receive(stage) for stage in earlier]
        values = self.arguments(inputs, {name: value for each in received for name, value in each.items()})
        outputs = dict(zip(self.stage.writes, self.forward(values), strict=True))
        for reader in later:
            self.send(self.outgoing(inputs, outputs, reader), reader.index)

        share = torch.zeros(())
        if self.stage.is_last:
            logits, labels = outputs["logits"][:, :-1], values["labels"][:, 1:]
            share = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / targets
            share.backward()
        else:
            gradients = {name: each for reader in later[::-1] for name, each in self.receive(reader.index).items()}
            torch.autograd.backward([outputs[name] for name in gradients], list(gradients.values()))
        for stage in earlier[::-1]:
            self.send(
                {name: self.gradient_for(each) for name, each in received[stage].items() if each.grad is not None},
                stage,
            )
        return share.detach()

    def summed_gradients(self, of_ranks):
        names = {name for gradients in of_ranks for name in gradients}
        return {name: sum(gradients[name] for gradients in of_ranks if name in gradients) for name in sorted(names)}

    def norm(self, gradients):
        return torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()

    def update(self):
        gradients = self.summed_gradients(
            from_all_ranks({self.names[each]: each.grad for each in self.stage.parameters()})
        )
        clip = min(1, self.case.max_grad_norm / self.norm(gradients)) if self.case.max_grad_norm else 1
        for parameter in self.stage.parameters():
            parameter.data -= self.case.lr * clip * gradients[self.names[parameter]]
            parameter.grad = None

    def run(self):
        for window in self.case.windows():
            own = sum(self.case.counts(batch)["loss"] for batch in window)
            targets = (over_ranks(own) // self.plan.stages).clamp(min=1)
            loss = sum(self.micro_batch(inputs, targets) for inputs in self.inputs(window))
            self.update()
            self.case.report(over_ranks(loss), self.stage)
