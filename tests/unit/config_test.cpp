#include "dtrain/config/load.h"
#include "dtrain/config/schema.h"
#include "dtrain/text.h"
#include "tests/support.h"

namespace dtrain {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class ConfigTest : public testing::Test {
 protected:
  /// `extra` starts on line 3.
  Config load(const std::string& extra, const std::vector<std::string>& overrides = {}) {
    std::vector<config::Setting> settings;
    std::ranges::transform(overrides, std::back_inserter(settings), config::parse_override);
    return load_config(
        folder.write("job.yaml", "data: {format: generated}\nmodel: {name: mlp}\n" + extra),
        settings);
  }

  std::string refusal(const std::string& extra, const std::vector<std::string>& overrides = {}) {
    return test::refusal([&] { load(extra, overrides); });
  }

  std::string refusal_of_whole(const std::string& text) {
    return test::refusal([&] { load_config(folder.write("job.yaml", text)); });
  }

  test::TemporaryFolder folder;
};

TEST_F(ConfigTest, OnlyDataAndModelAreRequired) {
  const Config config = load("");
  EXPECT_EQ(config.name, "job");
  EXPECT_EQ(config.launch.nproc_per_node, "1");
  EXPECT_EQ(config.launch.max_restarts, 0);
  EXPECT_THAT(config.model.hidden, ElementsAre(512, 256));
  EXPECT_THAT(refusal_of_whole(""),
              AllOf(HasSubstr("'data' is missing"), HasSubstr("'model.name' is missing")));
  EXPECT_EQ(refusal_of_whole("launch: {command: [echo, hi]}"), "(accepted)");
}

TEST_F(ConfigTest, OverridesAreYamlAndTheLastWins) {
  const Config config = load("train: {epochs: 2, max_steps: 5}",
                             {"train.epochs=3", "train={epochs: 4}", "train.max_steps=null",
                              "model.hidden=[8, 4]", "launch.env.GREETING=a=b"});
  EXPECT_EQ(config.train.epochs, 4);
  EXPECT_EQ(config.train.max_steps, std::nullopt);
  EXPECT_THAT(config.model.hidden, ElementsAre(8, 4));
  EXPECT_EQ(config.launch.env.at("GREETING"), "a=b");
}

TEST_F(ConfigTest, PathsAreRelativeToWhereTheyWereWritten) {
  EXPECT_EQ(load("launch: {run_dir: out}").launch.run_dir, folder.path() / "out");
  EXPECT_EQ(load("", {"launch.run_dir=out"}).launch.run_dir, fs::current_path() / "out");
}

TEST_F(ConfigTest, AWrongKeyGetsItsLineAndTheNearestRightOne) {
  EXPECT_THAT(refusal("train:\n  epocs: 3"),
              HasSubstr("job.yaml:4: unknown key 'train.epocs'; did you mean 'train.epochs'?"));
  EXPECT_THAT(refusal("optimiser: {lr: 1}"), HasSubstr("did you mean 'optimizer'?"));
  EXPECT_THAT(refusal("train: {lr: 1}"), HasSubstr("did you mean 'optimizer.lr'?"));
  EXPECT_THAT(refusal("optimizer: {learning_rate: 1}"), HasSubstr("name, lr, momentum"));
  EXPECT_THAT(refusal("", {"trian.epochs=1"}),
              AllOf(HasSubstr("override 'trian.epochs=1'"), HasSubstr("'train.epochs'")));
}

TEST_F(ConfigTest, AllProblemsComeAtOnce) {
  EXPECT_THAT(
      split(refusal("train:\n  epochs: many\n  batch_size: 0\nschedule: {name: cosin}\nddp: 3"),
            '\n'),
      ElementsAre(HasSubstr(":4: 'train.epochs' must be an integer"),
                  HasSubstr(":5: 'train.batch_size' must be an integer, 1 or more, not '0'"),
                  AllOf(HasSubstr(":6:"), HasSubstr("did you mean 'cosine'?")),
                  HasSubstr(":7: 'ddp' must be a mapping")));
}

TEST_F(ConfigTest, ADuplicateOrAConflictDoesNotHideTheOtherProblems) {
  EXPECT_THAT(split(refusal("seed: 1\nseed: 2\ntrain: {epocs: 1}\nddp: {sharded: true}"), '\n'),
              ElementsAre(HasSubstr(":4: duplicate key"), HasSubstr(":5: unknown key"),
                          HasSubstr(":6: 'ddp.sharded' leaves each rank")));
}

TEST_F(ConfigTest, EverySpellingGivesTheResultOfTheCleanFile) {
  const std::string name = "caf\xC3\xA9 1";
  const std::string clean = "name: " + name +
                            "\ndata: {format: generated, augment: [flip]}\nmodel: {name: mlp}\n"
                            "seed: 1000\noptimizer: {lr: 0.001, zero: true, nesterov: false}\n";
  const auto result_of = [&](const std::string& text) {
    return to_yaml(load_config(folder.write("job.YML", text)));
  };
  const auto in_utf16 = [&](bool is_big_endian) {
    std::string bytes;
    for (const char latin1 : replace_all(clean, "\xC3\xA9", "\xE9"))
      bytes += is_big_endian ? std::string{'\0', latin1} : std::string{latin1, '\0'};
    return bytes;
  };
  EXPECT_THAT(test::refusal([&] { result_of(in_utf16(false)); }), testing::HasSubstr("as UTF-8"));
  ::setenv("DTRAIN_TEST_NAME", name.c_str(), 1);
  for (const std::string& variant :
       {replace_all(clean, "\n", "\r\n"), replace_all(clean, "\n", "\r"), "\xEF\xBB\xBF" + clean,
        "\xFE\xFF" + in_utf16(true), "\xFF\xFE" + in_utf16(false), replace_all(clean, "mlp", "MLP"),
        replace_all(clean, "[flip]", "Flip"), replace_all(clean, "0.001", "1e-3"),
        replace_all(clean, "1000", "1_000"), replace_all(clean, "1000", "1e3"),
        replace_all(replace_all(clean, "true", "Yes"), "false", "NO"),
        clean + "train: {max_steps: ~}", replace_all(clean, name, "${DTRAIN_TEST_NAME}"),
        replace_all(clean, "1000", "${DTRAIN_TEST_UNSET:-1000}")}) {
    EXPECT_EQ(result_of(variant), result_of(clean)) << printable(variant);
  }
}

TEST_F(ConfigTest, VariablesMustBeSetAndAreExpandedOnlyOnce) {
  EXPECT_THAT(refusal("name: ${DTRAIN_TEST_UNSET}"),
              HasSubstr(":3: 'name' uses the variable 'DTRAIN_TEST_UNSET', which is not set"));
  EXPECT_THAT(refusal("launch: {run_dir: ${HOME}/x}"),
              HasSubstr(":3: inside { } or [ ], a value with a variable needs quotes"));
  const Config config = load("name: $${a} $5\nlaunch:\n  log_line_prefix_template: ${rank}");
  EXPECT_EQ(config.name, "${a} $5");
  const Config again = load_config(folder.write("again.yaml", to_yaml(config)));
  EXPECT_EQ(again.name, config.name);
  EXPECT_EQ(again.launch.log_line_prefix_template, "${rank}");
}

TEST_F(ConfigTest, SettingsMustFitTogether) {
  EXPECT_THAT(refusal("optimizer:\n  nesterov: true"), HasSubstr(":4: 'optimizer.nesterov' needs"));
  EXPECT_THAT(refusal("", {"data={format: idx, path: /no/such/folder}"}),
              HasSubstr("'/no/such/folder', which is not a folder"));
}

TEST_F(ConfigTest, WhatYamlCppLetsThroughIsCaught) {
  EXPECT_THAT(refusal("seed: 1\nseed: 2"),
              HasSubstr(":4: duplicate key 'seed', first set on line 3"));
  EXPECT_THAT(refusal("name: \"open\nseed: 2\n"), HasSubstr(":3: a quote opens here"));
  EXPECT_THAT(refusal("name: \"open\nschedule: {name: \"cosine\"}\n"),
              HasSubstr(":3: a quote opens here"));
  EXPECT_THAT(refusal("optimizer: {lr: 0,1}"), HasSubstr("without a comma"));
  EXPECT_THAT(refusal("train: &loop {epochs: *loop}"), HasSubstr(":3:"));
  EXPECT_THAT(refusal("train:\n\tepochs: 2"), HasSubstr(":4: this line is indented with a tab"));
  EXPECT_THAT(refusal("---\nseed: 2"), HasSubstr("second YAML document"));
  EXPECT_EQ(load("name: \"closed\"").name, "closed");
}

TEST_F(ConfigTest, MergesYieldToKeysBesideThem) {
  const Config config =
      load("x-base: &base {epochs: 7, batch_size: 9}\ntrain: {<<: *base, epochs: 2}");
  EXPECT_EQ(config.train.epochs, 2);
  EXPECT_EQ(config.train.batch_size, 9);
}

TEST_F(ConfigTest, ADocumentThatExplodesIsRefusedAtOnce) {
  std::string bomb = "x-0: &a0 [x, x]\n";
  for (int level = 1; level < 25; ++level)
    bomb += strf("x-{0}: &a{0} [*a{1}, *a{1}, *a{1}]\n", level, level - 1);
  EXPECT_THAT(refusal(bomb), HasSubstr("expands to more than"));
  EXPECT_THAT(refusal("x-deep: " + std::string(100, '[') + std::string(100, ']')),
              HasSubstr("nested more than"));
}

TEST_F(ConfigTest, AWrittenConfigReadsBackTheSame) {
  test::Dice dice(5);
  for (int round = 0; round < 200; ++round) {
    Config config = load("");
    config.name = dice.text(1, "a-") + "1" + dice.text(8, "an1 :#'\"\\-[{,~&*\n\t");
    config.launch.env[dice.text(4, "Ab_") + "x"] =
        dice.one_in(2) ? "null" : dice.text(6, "yes0: #");
    config.optimizer.lr = 1.0 / static_cast<double>(1 + dice.below(1000000));
    const std::string written = to_yaml(config);
    const Config again = load_config(folder.write("again.yaml", written));
    EXPECT_EQ(again.name, config.name);
    EXPECT_EQ(again.launch.env, config.launch.env);
    EXPECT_EQ(again.optimizer.lr, config.optimizer.lr);
    EXPECT_EQ(to_yaml(again), written);
  }
}

TEST_F(ConfigTest, AMangledFileIsAcceptedOrRefusedWithALine) {
  const std::string clean = to_yaml(load(""));
  test::Dice dice(6);
  for (int round = 0; round < 500; ++round) {
    std::string text = clean;
    text.replace(dice.below(text.size()), dice.below(4), dice.text(3, " \n\t:-[]{}&*'\"#,a1|>?"));
    EXPECT_THAT(refusal_of_whole(text), testing::ContainsRegex("accepted|job.yaml:[0-9]+: "))
        << text;
  }
}

TEST(ConfigReference, NamesEverySetting) {
  std::string reference;
  for (const fs::path& page : list_directory(fs::path(DTRAIN_SOURCE_DIR) / "docs/reference"))
    reference += read_file(page);
  Config config;
  for (const auto& field : config::fields(config)) {
    const std::string flag = "`" + replace_all(replace_all(field.key, "launch.", "--"), "_", "-");
    EXPECT_TRUE(contains(reference, "`" + field.key + "`") || contains(reference, flag))
        << field.key;
  }
}

}  // namespace
}  // namespace dtrain
