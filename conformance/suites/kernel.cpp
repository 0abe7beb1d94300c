#include "isoloss/conformance/suites/kernel.h"

#include "isoloss/conformance/generate/draw.h"

namespace isoloss::conformance {
namespace {

void some_ignored(LossCase& c) { c.ignored = between(1, c.rows - 2); }

std::vector<LossProperty> in_each_dtype() {
  std::vector<LossProperty> properties;
  for (const Dtype dtype : all<Dtype>()) {
    const std::string name = name_of(dtype);
    const auto draw = [=](LossCase& c) { c.dtype = dtype; };
    properties.push_back(
        {name + "-loss", "The loss of " + name + " logits has fp32's accuracy", draw, LossAspect::kLoss});
    properties.push_back(
        {name + "-gradient", "So has their gradient, up to its rounding", draw, LossAspect::kGradient});
  }
  return properties;
}

std::vector<LossProperty> on_hard_inputs() {
  return {
      {"upstream", "The gradient is right under any factor, such as an fp16 scale",
       [](LossCase& c) {
         c.dtype = in_turn(std::vector{Dtype::kFp16, Dtype::kBf16, Dtype::kFp32});
         c.upstream = in_turn(std::vector{65536.0, -0.375, 3.0, 0x1p-6});
         c.spread = 4;
       },
       LossAspect::kGradient},
      {"odd-vocabulary", "No vocabulary is too small or too odd",
       [](LossCase& c) { c.vocab = in_turn(std::vector{3, 2, 1021, 37, 4099, between(2, 600)}); }},
      {"large-vocabulary", "Nor too large",
       [](LossCase& c) {
         c.rows = 2;
         c.vocab = in_turn(std::vector{50257, 128256, 32000, 65537});
       }},
      {"extreme-logits", "Logits may be huge, or all far below 0",
       [](LossCase& c) {
         c.vocab += 1;
         c.centre = in_turn(std::vector{-200.0, 200.0, 0.0, -30000.0});
         c.spread = c.centre == 0 ? 3000 : 5;
       }},
      {"masked-logits", "A logit of -inf has probability 0, however many there are",
       [](LossCase& c) {
         c.masked = in_turn(std::vector{0.5, 1.0});
         c.vocab = in_turn(std::vector{64, 9000, 2176});
       }},
      {"strides", "The logits may be any view",
       [](LossCase& c) {
         c.strides = in_turn(std::vector{Strides::kPadded, Strides::kEveryOther, Strides::kTransposed});
         c.dtype = one_of({Dtype::kFp32, Dtype::kBf16, Dtype::kFp16});
       }},
      {"wide-offsets", "A row may lie more than 2^31 elements from the first",
       [](LossCase& c) {
         c.rows = 3;
         c.dtype = Dtype::kBf16;
         c.strides = Strides::kFar;
       }},
      {"ignored-rows", "An ignored row counts for nothing, also in the divisor", some_ignored},
      {.name = "many-rows",
       .claim = "Thousands of rows, unevenly masked, count alike",
       .draw =
           [](LossCase& c) {
             // More than one chunk of any usual size, and a number of targets that no 16-bit float holds.
             c.rows = c.dtype == Dtype::kFp32 ? between(16'500, 17'000) : between(4200, 4500);
             c.vocab = 64;
             c.ignored = c.rows - ((64 * (c.rows / 100)) + 7);
           },
       .is_large = true},
      {"inputs-unchanged", "Neither pass changes the logits or the labels", some_ignored, LossAspect::kInputs},
      {.name = "no-target",
       .claim = "The mean of no targets is 0, and so is its gradient",
       .draw = [](LossCase& c) { c.ignored = c.rows; },
       .is_ours = true},
      {.name = "unread-rows",
       .claim = "NaN in an ignored row reaches nothing",
       .draw = [](LossCase& c) { some_ignored(c), c.poisoned = true; },
       .is_ours = true},
  };
}

// Each also has ignored rows in most of its cases, since the divisor is where options go wrong.
LossProperty option(const char* name, const char* keyword, const char* claim, void (*set)(LossCase&)) {
  const auto draw = [=](LossCase& c) {
    if (in_turn(3) != 0) some_ignored(c);
    set(c);
  };
  return {name, claim, draw, LossAspect::kBoth, keyword};
}

std::vector<LossProperty> with_options() {
  return {
      option("class-weights", "weight", "Weights scale each target and the divisor",
             [](LossCase& c) { c.weight = true; }),
      option("label-smoothing", "label_smoothing", "Smoothing follows torch's",
             [](LossCase& c) { c.label_smoothing = one_of({0.1, 0.5}); }),
      option("z-loss", "z_loss", "Each target adds z_loss * logsumexp^2",
             [](LossCase& c) { c.z_loss = one_of({1e-4, 1e-2}); }),
      option("softcap", "softcap", "Logits are first capped by c * tanh(z / c)",
             [](LossCase& c) { c.softcap = one_of({30.0, 2.0}); }),
      option("reductions", "reduction", "The sum, and each row's loss under its own upstream gradient",
             [](LossCase& c) { c.reduction = in_turn(2) == 0 ? "none" : "sum"; }),
      option("ignore-index", "ignore_index", "Any label can be the ignored one",
             [](LossCase& c) { some_ignored(c), c.ignore_index = one_of({0, -1}); }),
      option("shift", "shift", "Position t predicts label t + 1", [](LossCase& c) { c.shift = true; }),
      option("normalizer", "normalizer", "The normalizer replaces the divisor",
             [](LossCase& c) { c.normalizer = c.rows + between(1, 20); }),
      option("shards", "group", "Ranks that each hold a slice of the vocabulary give the whole one's loss",
             [](LossCase& c) {
               c.shards = 2 + in_turn(2);
               c.vocab *= c.shards;
               c.uneven_shards = true;
               c.label_smoothing = in_turn(3) == 0 ? 0 : 0.1;
             }),
  };
}

}  // namespace

const std::vector<LossProperty>& kernel_properties() {
  static const std::vector<LossProperty> kProperties = [] {
    std::vector<LossProperty> properties;
    for (const auto& part : {in_each_dtype(), on_hard_inputs(), with_options()}) {
      properties.insert(properties.end(), part.begin(), part.end());
    }
    for (LossProperty& property : properties) property.name.insert(0, "kernel/");
    return properties;
  }();
  return kProperties;
}

// An ordinary case has nothing that a kernel should find hard, so that each property fails for its own reason.
LossCase draw_loss_case(const LossProperty& property) {
  LossCase c{.dtype = in_turn(std::vector{Dtype::kFp32, Dtype::kBf16, Dtype::kFp16}),
             .rows = growing(3, 12),
             .vocab = 64 * growing(1, 40),
             .seed = between(0, 1 << 30),
             .spread = one_of({1.0, 3.0})};
  property.draw(c);
  return c;
}

}  // namespace isoloss::conformance
