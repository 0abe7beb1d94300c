#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Numbers = std::vector<double>;

// The numbers on each line that a command prints.
std::vector<Numbers> run(const std::string& command) {
  std::vector<Numbers> lines;
  // Threads only slow such small models down, and badly so beside other tests.
  // NOLINTNEXTLINE(bugprone-command-processor): the commands are these tests' own.
  FILE* const output = popen(("OMP_NUM_THREADS=1 " + command).c_str(), "r");
  for (std::array<char, 256> line{}; output && std::fgets(line.data(), line.size(), output);) {
    std::istringstream words(line.data());
    lines.emplace_back();
    for (std::string word; words >> word;) {
      if (double number = 0; std::istringstream(word) >> number) lines.back().push_back(number);
    }
  }
  EXPECT_TRUE(output && pclose(output) == 0) << command;
  return lines;
}

// Each line holds the step, the loss and its two terms.
std::vector<Numbers> two_heads(const std::string& options) { return run("'" TWO_HEADS "' '" TEXT_FILE "' " + options); }

TEST(Examples, BothHeadsLearnInBf16) {
  const std::vector<Numbers> curve = two_heads("");
  ASSERT_EQ(curve.size(), 100);
  for (size_t column = 1; column <= 3; ++column) EXPECT_LT(curve.back().at(column), 0.9 * curve.front().at(column));
}

TEST(Examples, TheFp32CurveDoesNotDependOnTheSplit) {
  const std::vector<Numbers> unsplit = two_heads("--fp32");
  ASSERT_EQ(unsplit.size(), 100);
  for (const std::string split : {"--accumulation 8", "--world-size 4", "--accumulation 8 --world-size 4"}) {
    const std::vector<Numbers> curve = two_heads("--fp32 " + split);
    ASSERT_EQ(curve.size(), unsplit.size());
    double worst = 0;
    for (size_t step = 0; step < curve.size(); ++step) {
      for (size_t column = 1; column <= 3; ++column) {
        worst = std::max(worst, std::abs(curve[step].at(column) / unsplit[step].at(column) - 1));
      }
    }
    // One fp32 epsilon for each step.
    EXPECT_LT(worst, 100 * 0x1p-23) << split;
  }
}

TEST(Examples, TheRewardActorAndCriticLossesFall) {
  const std::vector<Numbers> losses = run("'" RLHF "'");
  ASSERT_EQ(losses.size(), 3);
  for (const Numbers& loss : losses) EXPECT_LT(loss.at(1), loss.at(0));
}

TEST(Examples, EachPostTrainingLossFallsAlikeUnderBothSplits) {
  const std::vector<Numbers> losses = run("'" POST_TRAINING "'");
  ASSERT_EQ(losses.size(), 4);
  for (const Numbers& loss : losses) {
    EXPECT_LT(loss.at(1), loss.at(0));
    EXPECT_NEAR(loss.at(2), loss.at(1), 2e-6);
  }
}

}  // namespace
