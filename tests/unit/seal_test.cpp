#include "launcher/network/seal.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

TEST(Seal, OpensOnlyTheNextMessageFromTheSameSecretAndContext) {
  Seal sender("secret", "context");
  const std::string first = sender.close("one");
  const std::string second = sender.close("two");
  Seal receiver("secret", "context");
  EXPECT_EQ(receiver.open(first), "one");
  EXPECT_EQ(Seal(receiver).open(first), std::nullopt);
  EXPECT_EQ(receiver.open(second), "two");
  EXPECT_EQ(Seal("secret", "context").open(second), std::nullopt);
  EXPECT_EQ(Seal("", "context").open(first), std::nullopt);
  EXPECT_EQ(Seal("secret", "another").open(first), std::nullopt);
}

TEST(Seal, NoticesAnyChange) {
  const std::string sealed = Seal("secret", "").close("message");
  for (std::size_t at = 0; at < sealed.size(); ++at) {
    std::string changed = sealed;
    changed[at] ^= 1;
    EXPECT_EQ(Seal("secret", "").open(changed), std::nullopt);
    EXPECT_EQ(Seal("secret", "").open(sealed.substr(0, at)), std::nullopt);
  }
}

}  // namespace
}  // namespace dtrain::launch
