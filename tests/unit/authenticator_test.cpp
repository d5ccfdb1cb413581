#include "launcher/network/authenticator.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

TEST(Authenticator, AcceptsOnlyTheNextMessageFromTheSameSecretAndContext) {
  Authenticator sender("secret", "context");
  const std::string first = sender.sign("one");
  const std::string second = sender.sign("two");
  Authenticator receiver("secret", "context");
  EXPECT_EQ(receiver.verify(first), "one");
  EXPECT_EQ(Authenticator(receiver).verify(first), std::nullopt);
  EXPECT_EQ(receiver.verify(second), "two");
  EXPECT_EQ(Authenticator("secret", "context").verify(second), std::nullopt);
  EXPECT_EQ(Authenticator("", "context").verify(first), std::nullopt);
  EXPECT_EQ(Authenticator("secret", "another").verify(first), std::nullopt);
}

TEST(Authenticator, NoticesAnyChange) {
  const std::string tagged = Authenticator("secret", "").sign("message");
  for (std::size_t at = 0; at < tagged.size(); ++at) {
    std::string changed = tagged;
    changed[at] ^= 1;
    EXPECT_EQ(Authenticator("secret", "").verify(changed), std::nullopt);
    EXPECT_EQ(Authenticator("secret", "").verify(tagged.substr(0, at)), std::nullopt);
  }
}

}  // namespace
}  // namespace dtrain::launch
