#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/oracle/oracle.h"
#include "isoloss/conformance/subject/worker.h"

namespace isoloss::conformance {

// The user's own model, in the place of the case model.
struct CustomModel {
  std::string name;
  bool is_sampled = false;          // only some of its weights are reported, so no later step can start from them
  Objective objective = kCausalLm;  // the record that says what its loss counts
};

// The oracle of the user's own model: that model itself, run unsplit in a worker that no framework has touched.
class ModelOracle : public Oracle {
 public:
  ModelOracle(std::vector<std::string> command, const ModelSource& source, Seconds timeout);

  struct Prepared {
    Trace observed;  // its status says whether the model can be judged, and its message why not
    CustomModel model;
    std::string note;
  };

  // The names that `--model all` stands for. Throws OracleError.
  std::vector<std::string> architectures();
  // Builds the model, checks that it gives a trustworthy reference when called in this style, and leaves it for the
  // ranks.
  Prepared prepare(const std::string& name, const std::string& style);

  Weights initial_weights(const Case& /*c*/) override { return initial_; }
  Evaluation evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                      Arithmetic arithmetic) override;

 private:
  StepTrace answer(const Case& c, const Weights& weights, const Task& task);

  Worker worker_;
  Seconds timeout_;
  std::string style_;
  Weights initial_;
};

}  // namespace isoloss::conformance
