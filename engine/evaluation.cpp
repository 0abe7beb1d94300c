#include "isoloss/engine/evaluation.h"

#include <c10/util/StringUtil.h>

#include "isoloss/engine/replicas.h"

namespace isoloss::engine {

Evaluation::Evaluation(c10d::ProcessGroup& replicas, const std::vector<std::string>& names, at::Device device)
    : replicas_(replicas), means_(names, device) {
  TORCH_CHECK_VALUE(!names.empty(), "evaluate: there must be a term, but there is none");
  const std::string terms = c10::Join(", ", names);
  TORCH_CHECK_VALUE(same_on_all_ranks(replicas, terms, device),
                    "evaluate: all ranks must name the same terms, but they differ; rank ", replicas.getRank(), " has ",
                    terms);
}

void Evaluation::add(const Losses& losses) {
  means_.check("evaluate", losses);
  means_.add(losses);
}

}  // namespace isoloss::engine
