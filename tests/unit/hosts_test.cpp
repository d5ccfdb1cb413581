#include "launcher/plan/hosts.h"

#include "dtrain/text.h"
#include "launcher/plan/hostlist.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using Hosts = std::vector<Host>;
using testing::ElementsAre;
using testing::HasSubstr;

Hosts parse(std::string_view text) { return parse_hostfile(text, "hosts"); }

TEST(Hostfile, EveryDialectGivesTheSameHostsInFileOrder) {
  const Hosts expected{{"b", "", {0, 1}}, {"a", "", {0}}};
  for (const char* text :
       {"b slots=2\na slots=1", "b:2\na:1", "b slots=2 max_slots=8\na max-slots=1", "b\na:1\nb",
        "b SLOTS = 1\na:1\nb:1"}) {
    EXPECT_EQ(parse(text), expected) << text;
  }
  EXPECT_EQ(parse_host_list("b:2, a:1,"), expected);
}

TEST(Hostfile, LayoutChangesNothing) {
  test::Dice dice(13);
  const Hosts expected = parse("n1 slots=2\nme@n2:3\nn3");
  for (int round = 0; round < 300; ++round) {
    const std::string newline = dice.one_in(2) ? "\r\n" : "\n";
    const auto gap = [&] { return dice.text(3, " \t"); };
    std::string text = dice.one_in(2) ? "\xEF\xBB\xBF" : "";
    for (const std::string& line :
         {"n1\t" + gap() + "slots=2", std::string("me@n2:3"), std::string("n3")}) {
      while (dice.one_in(3)) text += gap() + (dice.one_in(2) ? "# x slots=9" : "") + newline;
      text += gap() + line + gap() + (dice.one_in(3) ? "#:" : "") + newline;
    }
    EXPECT_EQ(parse(text), expected) << text;
  }
}

TEST(Hostfile, UsersAddressesAndRanges) {
  EXPECT_EQ(parse("me@[fd00::1]:2\nfd00::2 slots=1\n[::1]\nn[09-10]:1"),
            (Hosts{{"fd00::1", "me", {0, 1}},
                   {"fd00::2", "", {0}},
                   {"::1"},
                   {"n09", "", {0}},
                   {"n10", "", {0}}}));
  EXPECT_EQ(parse_host_list("n[1,3]:1,[::1]:1").size(), 3);
}

TEST(Hostfile, EachBadLineIsNamed) {
  EXPECT_THAT(
      split(test::refusal([] {
              parse("ok\na slots=0\n\n-oProxyCommand=x\nb gpus=2\nn[3-1]\nc:2 slots=2\n$(x)");
            }),
            '\n'),
      ElementsAre(HasSubstr("hosts:2: the number of slots"), HasSubstr("hosts:4:"),
                  HasSubstr("hosts:5: 'gpus=2'"), HasSubstr("hosts:6:"), HasSubstr("hosts:7:"),
                  HasSubstr("hosts:8:")));
  EXPECT_THAT(test::refusal([] { parse("# nothing"); }), HasSubstr("names no host"));
}

TEST(Hostfile, AnyTextIsRefusedOrGivesNamesThatAreSafeForSsh) {
  test::Dice dice(14);
  for (int round = 0; round < 5000; ++round) {
    const std::string text = dice.text(12, "n19[]-,:@= ;'\n");
    test::refusal([&] {
      for (const Host& host : parse(text))
        EXPECT_THAT(host.destination(), testing::MatchesRegex("[n19:@][n19:@-]*")) << text;
    });
  }
}

TEST(Hostlist, ExpandsAsSlurmDoes) {
  EXPECT_THAT(expand_hosts("n[08-10,15]"), ElementsAre("n08", "n09", "n10", "n15"));
  EXPECT_THAT(expand_hosts("r[0-1]_b[0-1]x"), ElementsAre("r0_b0x", "r0_b1x", "r1_b0x", "r1_b1x"));
  EXPECT_THAT(test::refusal([] { expand_hosts("n[0-999][0-999]"); }), HasSubstr("more than"));
  EXPECT_THAT(test::refusal([] { expand_hosts("n[0-9223372036854775807]"); }),
              HasSubstr("more than"));
}

TEST(HostFilter, KeepsFileOrderAndDropsEmptiedHosts) {
  const Hosts all = parse("a:2\nb:3\nc:1");
  EXPECT_EQ(select_hosts(all, "b:2,0@a", ""), (Hosts{{"a", "", {0, 1}}, {"b", "", {0, 2}}}));
  EXPECT_EQ(select_hosts(all, "", "a@b:1@c:0"), (Hosts{{"b", "", {0, 2}}}));
  EXPECT_THAT(test::refusal([&] { select_hosts(all, "d", ""); }),
              HasSubstr("--include: 'd' is not one"));
  EXPECT_THAT(test::refusal([&] { select_hosts(all, "", "a:2"); }), HasSubstr("a has no slot '2'"));
  EXPECT_THAT(test::refusal([&] { select_hosts(all, "a", "b"); }), HasSubstr("cannot go together"));
}

TEST(ShellWords, QuotingAndSplittingAreInverse) {
  test::Dice dice(15);
  for (int round = 0; round < 500; ++round) {
    const std::vector<std::string> words{dice.text(5, "a '\"\\$\t"), dice.text(5, "a '\"\\")};
    EXPECT_EQ(split_shell_words(shell_quote(words[0]) + "  " + shell_quote(words[1])), words);
  }
}

}  // namespace
}  // namespace dtrain::launch
