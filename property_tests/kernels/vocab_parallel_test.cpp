#include "isoloss/kernels/torch/vocab_parallel.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "flavours.h"
#include "isoloss/engine/comm/in_process.h"
#include "loss_problem.h"

namespace isoloss::ops {
namespace {

class VocabParallel : public Flavoured {};

TEST_P(VocabParallel, AnyShardsGiveTheWholeLoss) {
  EXPECT_TRUE(rc::check([&] {
    const Case c = *cases();
    const Problem p = make_problem(c, dtype(), true);
    std::vector<int64_t> cuts(*range(0, 4));
    for (int64_t& cut : cuts) cut = *range(0, static_cast<int>(c.vocab) + 1);
    std::ranges::sort(cuts);
    std::vector<at::Tensor> shards = p.logits.tensor_split(cuts, 2);
    std::vector<int64_t> sizes;
    for (const at::Tensor& shard : shards) sizes.push_back(shard.size(2));
    if (*rc::gen::arbitrary<bool>()) sizes.clear();

    std::vector<at::Tensor> losses(shards.size());
    engine::run_in_process(static_cast<int>(shards.size()), [&](const auto& group) {
      const int rank = group->getRank();
      const at::Tensor logits = shards[rank].detach().requires_grad_();
      losses[rank] = vocab_parallel_cross_entropy(logits, p.labels, *group, p.options, sizes);
      losses[rank].backward(p.upstream);
      shards[rank] = logits.grad();
    });
    assert_matches(p, losses[0], at::cat(shards, 2));
    for (const at::Tensor& loss : losses) RC_ASSERT(loss.equal(losses[0]));
  }));
}

ISOLOSS_FOR_EVERY_FLAVOUR(VocabParallel, at::kBFloat16);

}  // namespace
}  // namespace isoloss::ops
