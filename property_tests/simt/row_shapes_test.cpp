#include <ATen/ATen.h>

#include "../kernels/flavours.h"
#include "../kernels/loss_problem.h"
#include "isoloss/kernels/row_shape.h"
#include "isoloss/kernels/torch/cross_entropy.h"

namespace isoloss::ops {
namespace {

class RowShapes : public Flavoured {
  void TearDown() override { kernels::cuda::force_row_shape({}); }
};

// Short rows in forced shapes have what long ones have in their own: slices, some of them empty, that are kept in part.
TEST_P(RowShapes, AnyShapeAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([&] {
    using rc::gen::element;
    kernels::cuda::force_row_shape({*element(32, 64), *element(1, 2, 4, 8), *element(0, 48, 528, 1 << 20)});
    const Case c = *cases();
    const Problem p = make_problem(c, dtype(), false);
    const at::Tensor loss = cross_entropy_and_grad(p.logits, p.labels, p.options, c.upstream, p.logits).loss;
    assert_matches(p, loss, p.logits);
  }));
}

ISOLOSS_FOR_EVERY_FLAVOUR(RowShapes, at::kFloat, at::kBFloat16);

TEST(RowShape, AnH100KeepsRealVocabulariesWholeWithThreeBlocksOnAMultiprocessor) {
  const kernels::cuda::RowRoom room{true, 226 << 10, 74 << 10};
  for (const int64_t vocab : {32000, 50257, 128256, 151936, 262144}) {
    const auto [threads, slices, kept_bytes] = one_pass_shape(2 * vocab, room);
    EXPECT_GE(2 * vocab / slices, 32 << 10) << vocab;
    EXPECT_LE(2 * vocab / slices, std::min(64 << 10, kept_bytes)) << vocab;
    EXPECT_LE(kept_bytes, room.one_of_three);
    EXPECT_LE(3 * threads * 64, 1 << 16) << "registers";
  }
  EXPECT_THROW(kernels::cuda::force_row_shape({96, 1, 0}), std::invalid_argument);
}

}  // namespace
}  // namespace isoloss::ops
