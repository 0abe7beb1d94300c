#include "isoloss/conformance/commands/variants.h"

#include <algorithm>

#include "isoloss/conformance/run/selection.h"

namespace isoloss::commands {
namespace {

using conformance::Declaration;

// Leaves them all if none fits, so that the run says why.
void prefer(std::vector<PlannedVariant>& plan, bool (*fits)(const Declaration&)) {
  const auto misfits = [&](const PlannedVariant& each) { return !fits(each.variant->declaration()); };
  if (!std::ranges::all_of(plan, misfits)) std::erase_if(plan, misfits);
}

// Returns whether any of the selected properties is left.
bool narrow(conformance::Settings& settings, const std::vector<std::string>& focus) {
  const std::vector<const conformance::Property*> selected = conformance::selected_properties(settings);
  settings.properties.clear();
  for (const conformance::Property* property : conformance::selected_properties({.properties = focus})) {
    if (std::ranges::count(selected, property) > 0) settings.properties.push_back(property->name);
  }
  return !settings.properties.empty();
}

}  // namespace

std::vector<PlannedVariant> plan_variants(const conformance::LoadedSubject& subject, const Arguments& arguments) {
  const bool is_named = !arguments.variants.empty() || !arguments.replayed.empty();
  std::vector<PlannedVariant> plan;
  for (const auto& variant : subject.variants) {
    conformance::Settings settings = arguments.settings;
    const std::vector<std::string>& focus = variant->declaration().focus;
    if (is_named || focus.empty() || narrow(settings, focus)) plan.push_back({variant.get(), settings});
  }
  if (is_named) return plan;
  // A loop that counts tokens stands beside these only to show the fix, and is no batch-mean.
  if (arguments.settings.reduction == conformance::Reduction::kBatchMean)
    prefer(plan, [](const Declaration& declaration) { return declaration.averages_means; });
  if (!arguments.model.empty()) {
    prefer(plan, [](const Declaration& declaration) {
      return std::ranges::count(declaration.dtypes, conformance::Dtype::kFp32) > 0;
    });
  }
  return plan;
}

}  // namespace isoloss::commands
