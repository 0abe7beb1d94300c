"""Loss functions with one fault each, and right ones in several styles."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

# Right


def by_logsumexp(logits, labels):
    """Its two casts round the gradient's two parts separately."""
    counts = labels != -100
    chosen = logits.gather(1, (labels * counts)[:, None])[:, 0].float()
    return ((logits.float().logsumexp(1) - chosen) * counts).sum() / counts.sum()


def by_log_softmax(logits, labels):
    return F.nll_loss(logits.log_softmax(1, dtype=torch.float32), labels)


def in_chunks(logits, labels):
    parts = zip(logits.chunk(3), labels.chunk(3), strict=True)
    return sum(F.cross_entropy(z.float(), y, reduction="sum") for z, y in parts) / (labels != -100).sum()


def on_kept_rows(logits, labels):
    return F.cross_entropy(logits[labels != -100].float(), labels[labels != -100])


def with_every_option(
    logits,
    labels,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    shift=False,
    normalizer=None,
):
    if shift:
        logits, labels = logits[0, :-1], labels[0, 1:]
    z = logits.float() if softcap is None else softcap * torch.tanh(logits.float() / softcap)
    counts = labels != ignore_index
    losses = F.cross_entropy(z, labels, weight, None, ignore_index, None, "none", label_smoothing)
    losses = losses + z_loss * counts * z.logsumexp(1) ** 2
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.sum() / (normalizer or (counts if weight is None else weight[labels[counts]]).sum())


def gathered(logits, group):
    parts = [torch.empty(logits.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, logits.detach().float().contiguous(), group)
    parts[dist.get_rank(group)] = logits.float()
    return torch.cat(parts, 1)


def over_shards(logits, labels, group, label_smoothing=0.0):
    return F.cross_entropy(gathered(logits, group), labels, label_smoothing=label_smoothing)


RIGHT = ("by_logsumexp", "by_log_softmax", "in_chunks", "on_kept_rows", "with_every_option", "over_shards")

# Wrong


def without_upcast(logits, labels):
    return F.cross_entropy(logits, labels)


def with_narrow_offsets(logits, labels):
    """A row whose offset wraps is read from another place."""
    offsets = (torch.arange(len(logits)) * logits.stride(0)).int()
    return F.cross_entropy(logits[torch.arange(len(logits)) * (offsets >= 0)].float(), labels)


def without_the_maximum(logits, labels):
    counts, z = labels != -100, logits.float()
    return (z.exp().sum(1).log() - z.gather(1, (labels * counts)[:, None])[:, 0])[counts].mean()


def times_one_hot(logits, labels):
    counts = labels != -100
    return -(logits.float().log_softmax(1) * F.one_hot(labels * counts, logits.shape[1])).sum(1)[counts].mean()


def over_all_rows(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none").mean()


def weights_not_in_divisor(logits, labels, weight=None):
    return F.cross_entropy(logits.float(), labels, weight, reduction="sum") / (labels != -100).sum()


def as_if_contiguous(logits, labels):
    return F.cross_entropy(logits.as_strided(logits.shape, (logits.shape[1], 1)).float(), labels)


def subtracts_in_place(logits, labels):
    logits -= 1
    return F.cross_entropy(logits.float(), labels)


def smooths_over_its_shard(logits, labels, group, label_smoothing=0.0):
    whole, counts = gathered(logits, group), labels != -100
    uniform = (whole.logsumexp(1) - logits.float().mean(1))[counts].mean() if label_smoothing else 0
    return (1 - label_smoothing) * F.cross_entropy(whole, labels) + label_smoothing * uniform


class RoundsEarly(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, labels):
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            loss = F.cross_entropy(leaf.float(), labels)
            (context.gradient,) = torch.autograd.grad(loss, leaf)
        return loss.detach()

    @staticmethod
    def backward(context, upstream):
        return context.gradient.float() * upstream, None


def rounds_before_the_factor(logits, labels):
    return RoundsEarly.apply(logits, labels)


def drops_the_tail(logits, labels):
    whole = max(1, logits.shape[1] // 8 * 8)
    counts, z = labels != -100, logits.float()
    return (z[:, :whole].logsumexp(1) - z.gather(1, (labels * counts)[:, None])[:, 0])[counts].mean()


def sharpens_the_logits(logits, labels):
    return F.cross_entropy(logits.float() * 1.05, labels)


def mean_of_chunk_means(logits, labels):
    parts = zip(logits.split(4096), labels.split(4096), strict=True)
    return torch.stack([F.cross_entropy(z.float(), y) for z, y in parts]).mean()


def counts_in_the_logits_dtype(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="sum") / (labels != -100).sum(dtype=logits.dtype)


def fills_spare_lanes_with_zero(logits, labels):
    return F.cross_entropy(F.pad(logits.float(), (0, -logits.shape[1] % 128)), labels)


def drops_the_upstream_gradient(logits, labels):
    loss = F.cross_entropy(logits.float(), labels)
    loss.register_hook(torch.ones_like)
    return loss


def ignores_its_options(
    logits, labels, ignore_index=0, reduction="", label_smoothing=0, z_loss=0, softcap=0, shift=0, normalizer=0
):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


# For each: the fault that must be named, if any, and the properties that must fail.
WRONG = {
    "without_upcast": ("loss-low-precision", "bf16-loss fp16-loss"),
    "with_narrow_offsets": ("index-overflow", "wide-offsets"),
    "without_the_maximum": ("non-finite-logits", "extreme-logits"),
    "times_one_hot": ("non-finite-logits", "masked-logits"),
    "over_all_rows": ("ignored-in-mean", "ignored-rows"),
    "weights_not_in_divisor": ("ignored-in-mean", "class-weights"),
    "as_if_contiguous": ("strides-ignored", "strides"),
    "subtracts_in_place": ("input-overwritten", "inputs-unchanged"),
    "smooths_over_its_shard": ("shard-as-whole", "shards"),
    "mean_of_chunk_means": ("mean-of-means", "many-rows"),
    "counts_in_the_logits_dtype": ("count-rounded", "many-rows"),
    "fills_spare_lanes_with_zero": ("non-finite-logits", "fp32-loss bf16-gradient odd-vocabulary ignored-rows"),
    "drops_the_upstream_gradient": ("upstream-ignored", "upstream"),
    "rounds_before_the_factor": (None, "upstream"),
    "drops_the_tail": (None, "odd-vocabulary large-vocabulary"),
    "sharpens_the_logits": (None, "fp32-loss fp32-gradient bf16-gradient fp16-gradient"),
    "ignores_its_options": (None, "ignore-index reductions label-smoothing z-loss softcap shift normalizer"),
}
