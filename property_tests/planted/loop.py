"""A right training loop with every feature, in small parts, so that a planted fault can replace just one."""

import functools

import torch
import torch.distributed as dist

from isoloss import objectives
from isoloss.declaration import DTYPES, FEATURES, LOSSES
from isoloss.objectives import answers, load_balancing

EVERYTHING = {
    "dtypes": DTYPES,
    "losses": LOSSES,
    "features": [each for each in FEATURES if each not in ("tied-stages", "checkpointing")],
    "empty_step": True,
}


def over_ranks(value):
    total = torch.as_tensor(value).clone()
    dist.all_reduce(total)
    return total


class Loop:
    loss_dtype = torch.float32

    def __init__(self, case):
        self.case = case
        self.build()

    def build(self):
        self.model = self.case.model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=self.case.lr, momentum=self.case.momentum)
        self.scale = self.case.loss_scale or 1.0
        self.clean_steps = 0

    # Forward and backward

    def windows(self):
        return self.case.windows()

    def counts(self, batch):
        return {term: int(count) for term, count in objectives.named(self.case.objective).counts(batch).items()}

    def divisors(self, window, term):
        """What each micro-batch's summed loss is divided by. Ranks' results are then added up."""
        return [max(1, int(over_ranks(sum(self.counts(batch)[term] for batch in window))))] * len(window)

    def forward(self, input_ids, batch):
        with torch.autocast("cpu", self.case.dtype, enabled=self.case.dtype != torch.float32):
            return self.model(input_ids, batch["attention_mask"], batch["labels"])

    def loss_sums(self, batch):
        def forward(input_ids):
            output = self.forward(input_ids, batch)
            self.case.report_forward(output)
            return output

        return objectives.named(self.case.objective).loss_sums(forward, batch, self.loss_dtype)

    def expert_counts(self, counts):
        return [over_ranks(sum(counts))] * len(counts)

    def old_log_probs(self, current):
        return vars(self).setdefault("rollout", current)

    @torch.no_grad()
    def after_first_pass(self, window):
        """With what the loss needs to know of the whole step, or of the policy that gave the answers."""
        forwards = [(functools.partial(Loop.forward, self, batch=batch), batch) for batch in window]
        added = [{}] * len(window)
        if self.case.objective == "load-balancing":
            counts = [load_balancing.expert_counts(load_balancing.router_logits(*each)) for each in forwards]
            added = [{"expert_counts": each} for each in self.expert_counts(counts)]
        if self.case.updates_per_rollout > 1:
            old = self.old_log_probs([answers.answer_log_probs(*each, torch.float32) for each in forwards])
            added = [{"old_log_probs": own, "other_old_log_probs": other} for own, other in old]
        return [batch | more for batch, more in zip(window, added, strict=True)]

    def backward(self, shares):
        """Gives the micro-batch's share of the loss, as the ranks' average counts it."""
        share = self.case.total(shares)
        (share * self.scale).backward()
        return share.detach() * self.case.world_size

    def accumulate(self, window):
        divisors = {term: self.divisors(window, term) for term in self.case.terms}
        seen = {term: [] for term in self.case.terms}
        for index, batch in enumerate(window):
            shares = {term: total / divisors[term][index] for term, total in self.loss_sums(batch).items()}
            self.case.report_backward(self.case.total(shares) * self.case.world_size, self.backward(shares))
            for term, share in shares.items():
                seen[term].append(share.detach())
        return seen

    # The update

    def synchronised(self):
        return list(self.model.parameters())

    def gradients(self):
        return [parameter.grad for parameter in self.model.parameters()]

    def reduce_gradients(self):
        for parameter in self.model.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self.synchronised()]
        total = over_ranks(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, part in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

    def unscale(self):
        torch._foreach_div_(self.gradients(), self.scale)

    def norm(self):
        return torch.cat([gradient.flatten() for gradient in self.gradients()]).norm()

    def clip(self):
        if self.case.max_grad_norm:
            torch._foreach_mul_(self.gradients(), (self.case.max_grad_norm / self.norm()).clamp(max=1))

    def overflowed(self):
        return self.case.growth_interval is not None and not self.norm().isfinite()

    def advance_schedule(self):
        self.optimizer.param_groups[0]["lr"] *= self.case.lr_decay

    def skip(self):
        self.scale, self.clean_steps = self.scale / 2, 0

    def apply(self):
        self.optimizer.step()
        self.advance_schedule()
        self.clean_steps += 1
        if self.clean_steps == self.case.growth_interval:
            self.scale, self.clean_steps = self.scale * 2, 0

    def clear_gradients(self):
        self.optimizer.zero_grad()

    def update(self):
        self.reduce_gradients()
        if self.overflowed():
            self.skip()
        else:
            self.unscale()
            self.clip()
            self.apply()
        self.clear_gradients()

    # What the user sees

    def logged(self, shares):
        return over_ranks(sum(shares))

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": (self.scale, self.clean_steps),
        }

    def restore(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scale, self.clean_steps = state["scaler"]

    def evaluation_loss(self, batches):
        total = sum((self.loss_sums(batch)["loss"] for batch in batches), torch.zeros(()))
        return over_ranks(total) / over_ranks(sum(self.counts(batch)["loss"] for batch in batches))

    def step(self, window):
        terms = {term: self.logged(shares) for term, shares in self.accumulate(window).items()}
        self.update()
        self.case.report(self.case.total(terms), self.model, terms=terms, scale=self.scale)

    def run(self):
        if self.case.evaluating:
            with torch.no_grad():
                return self.case.report(self.evaluation_loss(self.windows()[0]), self.model)
        for done, window in enumerate(self.windows(), start=1):
            self.step(self.after_first_pass(window))
            if done == self.case.resume_after:
                state = self.state()
                self.build()
                self.restore(state)
