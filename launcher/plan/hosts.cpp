#include "launcher/plan/hosts.h"

#include <algorithm>
#include <map>
#include <optional>

#include "dtrain/config/launch_options.h"
#include "dtrain/encoding.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/hostlist.h"

namespace dtrain::launch {
namespace {

constexpr std::string_view kNameCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:%";

int read_count(const std::string& text) {
  const std::int64_t count = to_integer(text).value_or(0);
  if (count < 1 || count > kMaxRanksPerNode) {
    throw InputError(strf("the number of slots must be from 1 to {}, not {}", kMaxRanksPerNode,
                          in_quotes(text)));
  }
  return static_cast<int>(count);
}

// A name goes on ssh's command line, where one that starts with a hyphen would be an option.
void check_name(const std::string& name, std::string_view what) {
  if (name.empty() || name.starts_with('-') ||
      name.find_first_not_of(kNameCharacters) != std::string::npos) {
    throw InputError(
        strf("{} is not a {}; a line is 'host slots=N' or 'host:N'", in_quotes(name), what));
  }
}

/// Parts `host:suffix`, where the host may be an IPv6 address, bare or in brackets.
std::pair<std::vector<std::string>, std::optional<std::string>> split_suffix(
    const std::string& word) {
  const std::size_t close = word.find(']');
  const bool is_bracketed =
      word.starts_with('[') && close != std::string::npos && word.find(':') < close;
  if (!is_bracketed && std::ranges::count(word, ':') > 1) return {{word}, std::nullopt};
  const std::size_t colon = word.find(':', is_bracketed ? close : 0);
  const auto suffix =
      colon == std::string::npos ? std::nullopt : std::optional(word.substr(colon + 1));
  if (!is_bracketed) return {expand_hosts(word.substr(0, colon)), suffix};
  if (std::min(colon, word.size()) != close + 1) check_name(word, "host name");
  return {{word.substr(1, close - 1)}, suffix};
}

std::vector<std::string> words_of(std::string line) {
  line = replace_all(replace_all(line, "\xC2\xA0", " "), "\t", " ");
  while (contains(line, "  ")) line = replace_all(line, "  ", " ");
  return split(trim(replace_all(replace_all(line, " =", "="), "= ", "=")), ' ');
}

class HostTable {
 public:
  /// `[user@]host[:N] [slots=N] [max_slots=M]`.
  void add_line(const std::string& line) {
    const std::vector<std::string> words = words_of(line);
    if (words.empty()) return;
    const std::size_t at = words[0].rfind('@');
    const std::string user = at == std::string::npos ? "" : words[0].substr(0, at);
    if (at != std::string::npos) check_name(replace_all(user, "@", ""), "user name");
    const auto [names, suffix] = split_suffix(words[0].substr(at + 1));
    std::optional<int> slots = suffix ? std::optional(read_count(*suffix)) : std::nullopt;
    std::optional<int> most;
    for (auto word = words.begin() + 1; word != words.end(); ++word) {
      const std::size_t equals = word->find('=');
      const std::string key = replace_all(to_lower(word->substr(0, equals)), "-", "_");
      if (equals == std::string::npos || (key != "slots" && key != "max_slots")) {
        throw InputError(
            strf("{} is not understood; a line is 'host slots=N' or 'host:N'", in_quotes(*word)));
      }
      if (key == "slots" && slots) throw InputError("the number of slots is given twice; keep one");
      (key == "slots" ? slots : most) = read_count(word->substr(equals + 1));
    }
    if (slots && most && *slots > *most) throw InputError("slots is more than max_slots");
    for (const std::string& name : names) add({name, user}, slots ? slots : most);
  }

  std::vector<Host> take(const std::string& source) {
    if (hosts_.empty()) throw InputError(source + " names no host; add one, as in 'node1 slots=8'");
    return std::move(hosts_);
  }

 private:
  void add(const Host& host, std::optional<int> count) {
    check_name(host.name, "host name");
    const auto [place, is_new] = places_.emplace(host.name, hosts_.size());
    if (is_new) hosts_.push_back(host);
    if (hosts_.size() > kMaxHosts)
      throw InputError(strf("there are more than {} hosts", kMaxHosts));
    Host& known = hosts_[place->second];
    if (known.user != host.user)
      throw InputError(strf("{} is listed with two different users", in_quotes(host.name)));
    // A PBS node file names a host once for each of its slots.
    if (!is_new && known.slots.empty()) known.slots = {0};
    for (int added = 0; added < count.value_or(is_new ? 0 : 1); ++added)
      known.slots.push_back(static_cast<int>(known.slots.size()));
    if (!known.slots.empty()) read_count(std::to_string(known.slots.size()));
  }

  std::vector<Host> hosts_;
  std::map<std::string, std::size_t> places_;
};

/// The slots that a filter names on each host; none stands for the whole host.
std::map<std::string, std::vector<int>> parse_filter(const std::string& text,
                                                     const std::vector<Host>& hosts) {
  std::map<std::string, std::vector<int>> chosen;
  for (const std::string& entry : split(text, '@')) {
    const auto [names, suffix] = split_suffix(std::string(trim(entry)));
    for (const std::string& name : names) {
      const auto host = std::ranges::find(hosts, name, &Host::name);
      if (host == hosts.end())
        throw InputError(strf("{} is not one of the job's hosts; write host[:slot,...] joined by @",
                              in_quotes(name)));
      std::vector<int>& slots = chosen[name];
      for (const std::string& slot : split(suffix.value_or(""), ',')) {
        const std::int64_t index = to_integer(trim(slot)).value_or(-1);
        if (index < 0 || index >= std::ssize(host->slots)) {
          throw InputError(strf("{} has no slot {}: it has {}, counted from 0", name,
                                in_quotes(slot), count_of(std::ssize(host->slots), "slot")));
        }
        slots.push_back(static_cast<int>(index));
      }
    }
  }
  return chosen;
}

}  // namespace

std::vector<Host> parse_hostfile(std::string_view bytes, const std::string& file_name) {
  constexpr std::size_t kMostShown = 20;
  const std::string text = plain_text(bytes);
  if (text.find('\0') != std::string::npos)
    throw InputError(strf("{}: is not UTF-8 text; save it as UTF-8", printable(file_name)));
  HostTable table;
  std::vector<std::string> problems;
  int number = 0;
  for (const std::string& line :
       split(replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n"), '\n')) {
    ++number;
    try {
      table.add_line(line.substr(0, line.find('#')));
    } catch (const InputError& error) {
      problems.push_back(strf("{}:{}: {}", file_name, number, error.what()));
      if (problems.size() == kMostShown) break;
    }
  }
  if (!problems.empty()) throw InputError(join(problems, "\n"));
  return table.take(file_name);
}

std::vector<Host> parse_host_list(const std::string& text) {
  HostTable table;
  try {
    for (const std::string& entry : split_host_list(text)) table.add_line(entry);
  } catch (const InputError& error) {
    throw InputError(strf("--hosts: {}", error.what()));
  }
  return table.take("--hosts");
}

std::vector<Host> select_hosts(std::vector<Host> hosts, const std::string& include,
                               const std::string& exclude) {
  if (include.empty() && exclude.empty()) return hosts;
  if (!include.empty() && !exclude.empty())
    throw InputError("--include and --exclude cannot go together; give one of them");
  const bool keeps = !include.empty();
  try {
    const auto chosen = parse_filter(include + exclude, hosts);
    std::vector<Host> selected;
    for (Host& host : hosts) {
      const auto named = chosen.find(host.name);
      if (named != chosen.end() && !named->second.empty()) {
        std::erase_if(host.slots, [&](int slot) {
          return (std::ranges::count(named->second, slot) > 0) != keeps;
        });
        if (!host.slots.empty()) selected.push_back(host);
      } else if ((named != chosen.end()) == keeps) {
        selected.push_back(host);
      }
    }
    if (selected.empty()) throw InputError("no host is left");
    return selected;
  } catch (const InputError& error) {
    throw InputError(strf("{}: {}", keeps ? "--include" : "--exclude", error.what()));
  }
}

}  // namespace dtrain::launch
