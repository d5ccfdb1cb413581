#include "launcher/observe/settings.h"

#include "dtrain/text.h"
#include "launcher/observe/secrets.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;

std::string masked(const std::string& command) {
  std::vector<std::string> secrets;
  return join(mask_secrets(split_shell_words(command), secrets), " ");
}

TEST(Secrets, AreMaskedInEveryUsualForm) {
  for (const auto& [given, shown] : std::vector<std::pair<std::string, std::string>>{
           {"--token=x --api-key y --lr 1", "--token=*** --api-key *** --lr 1"},
           {"'--password=a b' --db_pass 'c d'", "--password=*** --db_pass ***"},
           {"wandb.apiKey=x +hub.token=y", "wandb.apiKey=*** +hub.token=***"},
           {"--db=postgres://me:p/w@d@host/db", "--db=postgres://me:***@host/db"},
           {"https://abc@host/x", "https://***@host/x"},
           {"https://host/x?sig=abc&b=1", "https://host/x?sig=***"},
           {R"(-c 'cd x; HF_TOKEN=a run --secret "b c" d')",
            R"(-c cd x; HF_TOKEN=*** run --secret "***" d)"},
           {R"('{"api_key": "x", "lr": 1}')", R"({"api_key": "***", "lr": 1})"},
           {"-H 'Authorization: Bearer x'", "-H Authorization: ***"},
           {"hf_aaaaaaaaaaaaaaaaaaaaaaaa", "***"}})
    EXPECT_EQ(masked(given), shown);
}

TEST(Secrets, OrdinaryArgumentsAreKept) {
  const std::string command =
      "train.py --max-tokens 5 --tokenizer bpe --token-dropout=0.1 --use-auth --keys a --author b "
      "https://host/a@b s3://bucket/key";
  EXPECT_EQ(masked(command), command);
}

TEST(Secrets, AnErrorLosesItsSecretsAndKeepsItsProse) {
  std::vector<std::string> secrets;
  add_secrets({{"PLAIN", "given-value"}, {"DEBUG", "false"}}, Variables::kGiven, secrets);
  add_secrets({{"HOME", "/home/me"}, {"SIGNING_KEY", "first line\nsecond line"}},
              Variables::kInherited, secrets);
  for (const auto& [said, shown] : std::vector<std::pair<std::string, std::string>>{
           {"given-value is false in /home/me", "*** is false in /home/me"},
           {"bad 'second line'", "bad '***'"},
           {"invalid token: abcdef0123456789\nnext", "invalid token: ***\nnext"},
           {"missing key: layers.0.weight", "missing key: layers.0.weight"},
           {"in the forward pass: shapes differ", "in the forward pass: shapes differ"}})
    EXPECT_EQ(masked_message(said, secrets), shown);
}

TEST(Secrets, NoValueOfASecretOptionSurvivesAmongAnyWords) {
  test::Dice dice(5);
  for (int round = 0; round < 2000; ++round) {
    const auto word = [&] { return dice.text(10, "-=: '\"@/key"); };
    std::vector<std::string> secrets;
    const auto words =
        mask_secrets({word(), "--token", "S3CRET", word(), "--pw=S3CRET" + word()}, secrets);
    ASSERT_FALSE(contains(join(words, " "), "S3CRET")) << join(words, " ");
    ASSERT_EQ(without_secrets("S3CRET", secrets), kMask);
  }
}

std::vector<std::string> differences_of(const std::vector<std::string>& yamls) {
  std::vector<RunSettings> runs;
  std::ranges::transform(yamls, std::back_inserter(runs), parse_settings);
  std::vector<std::string> lines;
  for (const auto& [setting, values] : find_differences(runs))
    lines.push_back(setting + ": " + join(values, "|"));
  return lines;
}

TEST(Settings, OnlyWhatDiffersIsNamed) {
  EXPECT_THAT(differences_of({"{seed: 1, model: {hidden: [2]}, launch: {env: {A: a}, tee: 0}}",
                              "{seed: 1, model: {hidden: [3]}, launch: {env: {A: b}, tee: 1}}",
                              "{launch: {command: [a.py], tee: 1}}", "", "[damaged"}),
              ElementsAre("model.hidden: [2]|[3]|||", "launch.tee: 0|1|1||"));
  EXPECT_THAT(differences_of(
                  {"launch: {command: [a.py, in, --lr, '0.1', --shift, '-1', --amp, --key, a]}",
                   "launch: {command: [a.py, in, --shift, '-1', '2', --lr=0.2, n=3, --key, b]}"}),
              ElementsAre("--lr: 0.1|0.2", "--shift: -1|-1 2", "--amp: given|", "n: |3"));
}

}  // namespace
}  // namespace dtrain::launch
