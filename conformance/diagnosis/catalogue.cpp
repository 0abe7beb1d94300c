#include "isoloss/conformance/diagnosis/catalogue.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace isoloss::conformance {
namespace {

constexpr auto kFaults = std::to_array<Fault>({
    {"loss-summed", "The log adds up the window's losses instead of averaging them.",
     "Log the sum of the shares that go into backward."},
    {"loss-divided-twice", "The log divides a loss that was already scaled for accumulation.",
     "Add up the scaled losses, and do not divide again."},
    {"loss-last-micro-batch", "The log shows one micro-batch, not the step.",
     "Accumulate the loss over the window, and log it once a step."},
    {"loss-rank-local", "The log shows only rank 0's part of the batch.", "All-reduce the loss before logging it."},
    {"loss-carries-amp-scale", "The logged loss is multiplied by the fp16 factor.",
     "Log the loss from before the scaler touches it."},
    {"loss-low-precision", "The loss is computed or summed in bf16 or fp16, which keep two or three digits.",
     "Upcast the model's outputs to fp32 before the loss, and keep running sums in fp32."},
    {"eval-tail", "Evaluation drops or repeats the last samples, or averages the means of unequal batches.",
     "Add up losses and counts over every sample once, and divide at the end."},
    {"mean-of-means", "Each micro-batch's mean gets equal weight, so short sequences count for more.",
     "Sum the token losses and divide once by the step's token count."},
    {"mean-of-rank-means", "Each rank divides by its own token count, so a rank with few targets counts for more.",
     "All-reduce the token count before dividing by it."},
    {"not-divided", "Nothing divides by the accumulation count, so the result grows with it.",
     "Divide in exactly one place: pass the step's token count to the loss, or divide each mean by the window's "
     "length."},
    {"divided-twice", "The gradient is divided by the accumulation count twice.",
     "Divide in exactly one place, whatever the model returns."},
    {"world-factor", "The result is off by the world size.",
     "With a global token count, multiply by the world size once if the ranks' gradients are averaged, and not at all "
     "if they are summed. Tensor ranks share their targets, so neither count nor multiply over them."},
    {"count-before-shift", "The divisor counts each row's first label, which nothing predicts.",
     "Count labels[:, 1:]."},
    {"short-window-divisor", "A short last window is divided by the full accumulation count.",
     "Divide by what the window really holds."},
    {"short-window-dropped", "A short last window never gets its step.", "Step at the end of the data too."},
    {"empty-batch-nan", "A micro-batch or rank without a target takes the mean 0/0.",
     "Sum the token losses, and divide by the step's count, which is not 0."},
    {"aux-loss-scale", "A second loss term is scaled differently from the first.",
     "Divide each term by its own count over the step, and scale their sum once."},
    {"micro-batch-lost", "Some micro-batches' gradients never reach the update.",
     "Clear gradients once a step, and add to them rather than overwrite them."},
    {"replicas-diverge", "A gradient is not synchronised, so ranks end up with different weights.",
     "Reduce every parameter's gradient before the step."},
    {"count-rounded", "The token count is held in bf16 or fp16, which round counts above 256 and 2048.",
     "Keep the count as an integer, or in fp32."},
    {"samples-repeated", "All ranks train on the same samples, and the others are never seen.",
     "Give each rank its own share of the samples, as DistributedSampler does."},
    {"samples-leak", "Samples that are packed into one row attend to each other.",
     "Give attention the samples' boundaries, as a block mask or through position ids that it honours."},
    {"batch-coupled",
     "The loss is defined on the micro-batch, so a sample's gradient depends on the others in it. That is no slip, and "
     "no divisor mends it.",
     "Take statistics, negatives and rankings over the whole step, or over each sample alone."},
    {"labels-misaligned", "The labels are shifted twice, or not at all, so no position predicts the next token.",
     "Shift in exactly one place: logits[:, :-1] go with labels[:, 1:]."},
    {"gradient-not-cleared", "A step's gradient enters later updates too.",
     "Clear every gradient, and every buffer that sums them, once after each step."},
    {"gradient-low-precision", "Gradients are summed in bf16 or fp16, where a long window's later terms get lost.",
     "Sum and reduce gradients in fp32, beside the master weights."},
    {"clip-in-window", "The gradient is clipped after each micro-batch, so micro-batches count unequally.",
     "Clip once, between the window's last backward and the step."},
    {"schedule-per-rank", "The schedule advances once for each rank, so the learning rate depends on the world size.",
     "Advance it once for each optimizer step, or stretch it by the world size."},
    {"schedule-per-micro-batch",
     "The schedule advances once for each micro-batch, so the learning rate depends on the accumulation count.",
     "Advance it only when the optimizer has stepped."},
    {"schedule-not-restored", "The schedule starts afresh after a resume.",
     "Save and load the schedule's state with the optimizer's."},
    {"output-altered", "Forward does not give what the model returned.",
     "Return the model's output untouched, and scale the loss in backward."},
    {"gradient-misrouted", "Each output gets the gradient that belongs to another.",
     "Pair outputs and upstream gradients by name or by position, in one order."},
    {"unused-output", "An output or parameter without a gradient breaks the step.",
     "Treat a missing gradient as zero, and join every collective on every rank."},
    {"clip-before-unscale", "Gradients are clipped while they still carry the fp16 factor.",
     "Unscale first, then clip."},
    {"amp-scale-leak", "The update is off by the fp16 factor, or by a change of it.",
     "Scale the loss once, and unscale the gradients once by that same factor."},
    {"overflow-rank-local", "Only the rank that overflowed skips the step.",
     "All-reduce the overflow flag, or check the gradients after they are reduced."},
    {"schedule-on-skip", "The learning rate advances on a step that was skipped.",
     "Step the schedule only when the optimizer has stepped."},
    {"scaler-not-restored", "The scaler starts afresh after a resume.",
     "Save and load the scaler's state with the optimizer's."},
    {"norm-partial", "Clipping uses the norm of one stage or shard, or counts each rank's copy of a weight.",
     "Add up squared norms over stages and shards, each parameter once."},
    {"clip-misses-partial-sums",
     "Clipping does not reach the gradients that are still partial sums, such as a sequence-parallel norm's.",
     "Upgrade torch, or redistribute those gradients to `Replicate()` before clipping."},
    {"tied-gradient", "The stages that share a weight each apply only their own gradient.",
     "Sum a tied weight's gradient over its stages before the step."},
    {"tied-weights-apart", "After an update, the two uses of a tied weight no longer see the same values.",
     "Tie the weights before they are sharded or copied, so that only one of them is kept."},
    {"input-not-routed", "An input does not reach every stage that reads it.",
     "Send each input to its readers, or raise on every rank when one lacks it."},
    {"labels-mispaired", "The last stage pairs its outputs with another micro-batch's labels.",
     "Keep labels under their micro-batch's index, not in a separate queue."},
    {"name-dependent", "The same model behaves differently under another class name.",
     "Decide by a tensor's dtype or an explicit option, never by a name."},
    {"boundary-assumption", "A stage boundary assumes something about the dtype, strides or number of its values.",
     "Send dtype, shape and the need for a gradient with each tensor, and make it contiguous first."},
    {"shape-cached", "A stage boundary keeps the first shapes that it saw.", "Send each tensor's shape with it."},
    {"skip-not-routed", "Values reach only the next stage.",
     "Route a value to every stage that reads it, or relay it through those between."},
    {"scaled-per-stage", "Each stage repeats the accumulation scaling.", "Scale the loss once, on the last stage."},
    {"replicated-gradient-partial",
     "A weight that every tensor or context rank holds whole, such as a norm's, gets only a part of its "
     "gradient.",
     "If it sees only some positions, sum its gradient over those ranks before the step. Before a layer that is split "
     "by "
     "columns, sum the gradient of the input."},
    {"context-count", "The targets are miscounted when a sequence is split over ranks.",
     "Count the targets of each slice, add the counts up over context ranks and replicas, and divide once."},
    {"context-edge", "The labels are shifted after slicing, so the target at each slice's edge is lost or misplaced.",
     "Shift the labels on the whole sequence, and slice them afterwards."},
    {"vocabulary-uneven",
     "The tensor ranks' parts of the vocabulary are taken to be equally wide, or padding joins the softmax.",
     "Give each rank its own offset and width, and set the logits of padding to -inf."},
    {"index-overflow", "An offset into the logits is computed in 32 bits, and wraps past 2^31 elements.",
     "Widen the row's index to 64 bits before it is multiplied by the stride."},
    {"non-finite-logits",
     "The loss mishandles logits that are -inf, huge or far below 0, or counts a tile's spare lanes as logits.",
     "Subtract the row's maximum, keep a running maximum finite, and fill unused lanes with -inf."},
    {"ignored-in-mean", "The mean's divisor counts ignored rows, or leaves out the class weights.",
     "Divide by the sum of the weights of the rows that are not ignored."},
    {"upstream-ignored", "The loss's backward drops the upstream gradient, or uses one row's for all rows.",
     "Multiply each row's gradient by its own upstream gradient, whatever the value."},
    {"strides-ignored", "The loss takes its logits to be contiguous.",
     "Pass both strides to the kernel, or make the logits contiguous first."},
    {"input-overwritten", "The loss changes an input that its caller may still need.",
     "Write the gradient to memory of its own, unless the caller asks otherwise."},
    {"shard-as-whole", "A rank treats its slice of the vocabulary as the whole of it.",
     "Reduce the maximum, the sum and the smoothing term over all ranks, and smooth by the whole vocabulary's size."},
});

}  // namespace

std::span<const Fault> all_faults() { return kFaults; }

const Fault& fault_named(std::string_view id) {
  const auto* const fault = std::ranges::find(kFaults, id, &Fault::id);
  if (fault == kFaults.end()) throw std::logic_error("no fault has the id " + std::string(id));
  return *fault;
}

}  // namespace isoloss::conformance
