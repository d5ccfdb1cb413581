#include "launcher/plan/hostlist.h"

#include <utility>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

[[noreturn]] void refuse_too_many(const std::string& pattern) {
  throw InputError(strf("{} names more than {} hosts", in_quotes(pattern), kMaxHosts));
}

std::vector<std::string> expand_group(const std::string& group, const std::string& pattern) {
  std::vector<std::string> numbers;
  for (const std::string& range : split(group.empty() ? "," : group, ',')) {
    const std::string low = range.substr(0, range.find('-'));
    const auto first = to_integer(low);
    const auto last = low == range ? first : to_integer(range.substr(low.size() + 1));
    if (!first || !last || *last < *first) {
      throw InputError(strf("{} has the bad range {}; write it as in n[01-04,07]",
                            in_quotes(pattern), in_quotes(range)));
    }
    if (std::cmp_greater_equal(*last - *first, kMaxHosts - numbers.size()))
      refuse_too_many(pattern);
    for (std::int64_t offset = 0; offset <= *last - *first; ++offset)
      numbers.push_back(strf("{:0{}}", *first + offset, low.size()));
  }
  return numbers;
}

}  // namespace

std::vector<std::string> split_host_list(const std::string& text) {
  std::vector<std::string> entries(1);
  bool in_brackets = false;
  for (const char c : text) {
    if (c == '[' || c == ']') in_brackets = c == '[';
    if (c == ',' && !in_brackets) {
      entries.emplace_back();
    } else {
      entries.back() += c;
    }
  }
  std::erase_if(entries, [](const std::string& entry) { return trim(entry).empty(); });
  return entries;
}

std::vector<std::string> expand_hosts(const std::string& pattern) {
  std::vector<std::string> hosts(1);
  for (std::size_t at = 0; at < pattern.size();) {
    const std::size_t open = std::min(pattern.find('[', at), pattern.size());
    const std::size_t close = pattern.find(']', at);
    if (open < pattern.size() ? close == std::string::npos || close < open
                              : close != std::string::npos) {
      throw InputError(strf("the brackets in {} do not match", in_quotes(pattern)));
    }
    const auto endings = open < pattern.size()
                             ? expand_group(pattern.substr(open + 1, close - open - 1), pattern)
                             : std::vector<std::string>(1);
    if (hosts.size() * endings.size() > kMaxHosts) refuse_too_many(pattern);
    for (const std::string& start : std::exchange(hosts, {})) {
      for (const std::string& ending : endings)
        hosts.push_back(start + pattern.substr(at, open - at) + ending);
    }
    at = open < pattern.size() ? close + 1 : open;
  }
  return hosts;
}

}  // namespace dtrain::launch
