#include "isoloss/reports/words.h"

#include <gtest/gtest.h>

namespace isoloss::reports {
namespace {

TEST(Words, ALargePercentageHasNoExponent) {
  EXPECT_EQ(percent(0.00521), "0.521%");
  EXPECT_EQ(percent(0.3812), "38.1%");
  EXPECT_EQ(percent(9.996), "1000%");
  EXPECT_EQ(percent(10.5), "1050%");
  EXPECT_EQ(percent(1.2, 2), "120%");
}

TEST(Words, TheEndOfALogBeginsWithAWholeLine) {
  const std::string end = std::string(2500, 'b') + "\nlast\n";
  EXPECT_EQ(last_lines("first\n" + end), end);
  EXPECT_EQ(last_lines(end), end);
  EXPECT_EQ(last_lines("first\nlast"), "first\nlast");
}

}  // namespace
}  // namespace isoloss::reports
