#include "launcher/cli/arguments.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

SplitArguments split_up(const std::vector<std::string>& arguments) {
  return split_arguments(
      arguments, {{"nproc-per-node", 0, "N"}, {"no-python"}, {"module", 'm'}, {"tee", 't', "N"}});
}

TEST(Arguments, EverySpellingOfAFlagIsTheSameFlag) {
  for (const auto& typed : std::vector<std::vector<std::string>>{{"--nproc-per-node", "2"},
                                                                 {"--nproc_per_node=2"},
                                                                 {"--nproc", "2"},
                                                                 {"--nproc_per-node", "2"}}) {
    EXPECT_THAT(split_up(typed).options, ElementsAre("--nproc-per-node", "2"));
  }
  EXPECT_THAT(split_up({"-t3", "-m"}).options, ElementsAre("--tee", "3", "--module"));
}

TEST(Arguments, WhatFollowsAProgramIsUntouched) {
  test::Dice dice(7);
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> target{"train.py"};
    while (!dice.one_in(5))
      target.push_back(dice.one_in(3) ? "--nproc_per_node" : dice.text(4, "-mht= "));
    std::vector<std::string> arguments{"--tee", "3"};
    arguments.insert(arguments.end(), target.begin(), target.end());
    EXPECT_EQ(split_up(arguments).target, target);
    EXPECT_THAT(split_up(arguments).options, ElementsAre("--tee", "3"));
  }
}

TEST(Arguments, FlagsAfterAConfigAreStillOurs) {
  const auto [options, target] = split_up({"job.YML", "seed=1", "--nproc-per-node", "2", "name=x"});
  EXPECT_THAT(options, ElementsAre("--nproc-per-node", "2"));
  EXPECT_THAT(target, ElementsAre("job.YML", "seed=1", "name=x"));
}

TEST(Arguments, MistakesAreNamed) {
  EXPECT_THAT(test::refusal([] { split_up({"--nprocs-per-node=2"}); }),
              HasSubstr("the nearest is --nproc-per-node"));
  EXPECT_THAT(test::refusal([] { split_up({"--n", "2"}); }), HasSubstr("ambiguous"));
  EXPECT_THAT(test::refusal([] { split_up({"--tee", "--no-python", "x"}); }),
              HasSubstr("--tee needs a value"));
}

}  // namespace
}  // namespace dtrain::launch
