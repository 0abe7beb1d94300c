"""A right loop with tensor, sequence and context parallelism written by hand, in small parts."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

MESH = {"tensor": 4, "context": 4, "features": "clipping"}


def summed(value, *groups):
    total = value.detach().clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total


class Sum(torch.autograd.Function):
    """A sum over ranks, each of which goes on with it in its own way."""

    @staticmethod
    def forward(context, part, group):
        context.group = group
        return summed(part, group)

    @staticmethod
    def backward(context, gradient):
        return summed(gradient, context.group), None


class Sharded:
    def __init__(self, case):
        self.case, self.mesh, self.model = case, case.mesh, case.model()
        self.tensor, self.context, self.replicas = map(case.mesh.group, ("tensor", "context", "replica"))
        self.vocabulary = self.model.vocab_size
        self.widest = -(-self.vocabulary // self.tensor.size())
        for name, each in self.model.named_parameters():
            if each.dim() == 2:
                each.data = self.shard(name, each.data).clone()

    def shard(self, name, weight):
        dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
        return weight.chunk(self.tensor.size(), dim)[self.tensor.rank()]

    def first_token(self):
        return self.tensor.rank() * self.widest

    def joined(self, hidden):
        before, after = self.tensor.rank(), self.tensor.size() - 1 - self.tensor.rank()
        return Sum.apply(F.pad(hidden, (0, 0, before * hidden.shape[1], after * hidden.shape[1])), self.tensor)

    def scattered(self, part):
        return Sum.apply(part, self.tensor).chunk(self.tensor.size(), 1)[self.tensor.rank()]

    def local(self, tokens):
        """The tokens' rows in this rank's part of the vocabulary, and which of them it has."""
        rows = tokens - self.first_token()
        is_here = (rows >= 0) & (rows < len(self.model.lm_head.weight))
        return rows * is_here, is_here

    def logits(self, input_ids, mask):
        body, (rows, is_here) = self.model.model, self.local(input_ids)
        hidden = self.scattered(body.embed_tokens(rows) * is_here[..., None])
        for layer in body.layers:
            hidden = hidden + self.scattered(layer.self_attn(self.joined(layer.input_layernorm(hidden)), mask))
            hidden = hidden + self.scattered(layer.mlp(self.joined(layer.post_attention_layernorm(hidden))))
        return self.model.lm_head(self.joined(body.norm(hidden)))

    def log_partition(self, logits):
        return Sum.apply(logits.double().exp().sum(-1), self.tensor).log().float()

    def loss_sum(self, logits, targets):
        rows, is_here = self.local(targets)
        chosen = Sum.apply(logits.gather(-1, rows[..., None])[..., 0] * is_here, self.tensor)
        return ((self.log_partition(logits) - chosen) * (targets != -100)).sum()

    def positions(self, length):
        return torch.arange(length).chunk(self.context.size())[self.context.rank()]

    def targets(self, batch):
        return F.pad(batch["labels"][:, 1:], (0, 1), value=-100)[:, self.positions(batch["labels"].shape[1])]

    def count(self, window):
        return sum((self.targets(batch) != -100).sum() for batch in window)

    def divisor(self, window):
        return summed(self.count(window), self.context, self.replicas).clamp(min=1)

    def share(self, batch, divisor):
        held = self.positions(batch["labels"].shape[1])
        with self.mesh.holding(self.model, held):
            logits = self.logits(batch["input_ids"][:, held], batch["attention_mask"][:, held])
        return self.loss_sum(logits, self.targets(batch)) / divisor

    def reduced(self, gradient):
        return summed(gradient, self.context, self.replicas, *[self.tensor] * (gradient.dim() == 1))

    def norm(self, gradients):
        squares = sum(each.square().sum() / (self.tensor.size() if each.dim() == 1 else 1) for each in gradients)
        return summed(squares, self.tensor).sqrt()

    def logged(self, loss):
        return summed(loss, self.context, self.replicas)

    def run(self):
        for window in self.case.windows():
            divisor = self.divisor(window)
            loss = sum(self.share(batch, divisor) for batch in window)
            (loss / self.tensor.size()).backward()  # Every tensor rank has the whole loss.
            gradients = [self.reduced(each.grad) for each in self.model.parameters()]
            clip = min(1, self.case.max_grad_norm / self.norm(gradients)) if self.case.max_grad_norm else 1
            for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
                parameter.data -= self.case.lr * clip * gradient
            self.model.zero_grad()
            self.case.report(self.logged(loss), self.model)


class Zigzag(Sharded):
    """Each context rank holds an early block and a late one. The vocabulary is padded, and the padding masked."""

    def positions(self, length):
        blocks = torch.arange(length).tensor_split(2 * self.context.size())
        return torch.cat((blocks[self.context.rank()], blocks[-1 - self.context.rank()]))

    def shard(self, name, weight):
        if len(weight) == self.vocabulary:
            weight = F.pad(weight, (0, 0, 0, self.widest * self.tensor.size() - self.vocabulary))
        return super().shard(name, weight)

    def log_partition(self, logits):
        return super().log_partition(logits[..., : self.vocabulary - self.first_token()])
