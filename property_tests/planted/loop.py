"""A right training loop in small parts, so that a planted fault can replace just one."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def summed_over_ranks(value):
    total = torch.as_tensor(value).clone()
    dist.all_reduce(total)
    return total


class Loop:
    def __init__(self, case):
        self.case = case
        self.model = case.model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=case.lr)

    def windows(self):
        return self.case.windows()

    def count(self, batch):
        return int((batch["labels"][:, 1:] != -100).sum())

    def divisors(self, window):
        """What each micro-batch's summed loss is divided by. Ranks' results are then added up."""
        return [int(summed_over_ranks(sum(map(self.count, window))))] * len(window)

    def loss_sum(self, batch):
        logits = self.model(batch["input_ids"], batch["attention_mask"])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")

    def backward(self, share):
        share.backward()

    def synchronised(self):
        return list(self.model.parameters())

    def reduce_gradients(self):
        gradients = [parameter.grad for parameter in self.synchronised()]
        total = summed_over_ranks(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, part in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def logged(self, shares):
        return summed_over_ranks(sum(shares))

    def run(self):
        for window in self.windows():
            shares = []
            for batch, divisor in zip(window, self.divisors(window), strict=True):
                share = self.loss_sum(batch) / divisor
                self.backward(share)
                shares.append(share.detach())
            self.reduce_gradients()
            self.update()
            self.case.report(self.logged(shares), self.model)
