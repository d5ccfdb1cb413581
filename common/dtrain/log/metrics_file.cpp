#include "dtrain/log/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/clock.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// Removes the last line from `text`, and returns it with its line end.
std::string_view pop_line(std::string_view& text) {
  const std::size_t start = text.substr(0, text.size() - 1).rfind('\n') + 1;
  return std::exchange(text, text.substr(0, start)).substr(start);
}

/// It may have been cut short, by a crash or a full disk.
bool is_our_line(std::string_view line) {
  constexpr std::string_view kTime = R"({"time":)";
  constexpr std::string_view kSplit = R"(,"split":")";
  const bool is_whole = line.ends_with("}\n");
  line = line.substr(0, line.find_first_of(std::string_view("\0\n", 2)));
  const auto skip = [&](std::string_view start) {
    const bool matches = line.starts_with(start) || (!is_whole && start.starts_with(line));
    line.remove_prefix(std::min(line.size(), start.size()));
    return matches;
  };
  if (!skip(kTime)) return false;
  line.remove_prefix(std::min(line.size(), line.find_first_not_of("0123456789.")));
  return skip(kSplit) && (!is_whole || contains(line, R"(","step":)"));
}

/// An empty file may be one that the program has opened and not yet written to.
bool is_users_file(const fs::path& file, bool may_be_empty) {
  if (!fs::is_regular_file(file)) return false;
  const MappedFile content(file);
  std::string_view text = content.bytes();
  if (text.empty()) return !may_be_empty;
  const std::string_view first = text.substr(0, text.find('\n') + 1);
  return !is_our_line(first) || !is_our_line(pop_line(text));
}

// An event file is made together with the metrics. TensorBoard's own have a host in their names.
bool has_our_events(const RunDirectory& run) {
  return std::ranges::any_of(list_directory(run.tensorboard()), [](const fs::path& file) {
    const auto parts = split(file.filename().native(), '.');
    return parts.size() == 6 && parts[2] == "tfevents" && to_integer(parts[4]);
  });
}

// From the end, so that a restart does not take longer as the run grows. Cutting needs no room on
// the disk.
void drop_lines_from(const fs::path& file, std::int64_t first_step) {
  if (!fs::is_regular_file(file)) return;
  const MappedFile content(file);
  std::string_view kept = content.bytes();
  for (std::string_view rest = kept; !rest.empty(); kept = rest) {
    const std::string_view text = pop_line(rest);
    if (!is_our_line(text)) break;
    const Json line = parse_shallow(text);
    if (line.contains("step") && line.value("logged_at", line["step"]) < first_step) break;
  }
  if (kept.size() < content.bytes().size()) fs::resize_file(file, kept.size());
}

bool have_a_figure_in_common(const Json& line, const Json& other) {
  return std::ranges::any_of(line.items(), [&](const auto& field) {
    return field.key() != "split" && field.key() != "step" && other.contains(field.key());
  });
}

void replace_end(const fs::path& file, std::size_t position, std::string_view end) {
  const UniqueFd opened = open_file(file, O_WRONLY);
  ::lseek(opened.get(), static_cast<off_t>(position), SEEK_SET);
  if (const auto error = write_all(opened.get(), end))
    throw std::system_error(error, "cannot write " + printable(file.native()));
  fs::resize_file(file, position + end.size());
}

}  // namespace

bool has_own_metrics(const fs::path& folder) try {
  const fs::path file = RunDirectory(folder).metrics();
  return is_present(file) && !is_users_file(file, /*may_be_empty=*/false);
} catch (const std::system_error&) {
  return false;
}

MetricsFile::MetricsFile(const fs::path& folder, std::optional<std::int64_t> resumed_step)
    : run_(folder), path_(run_.metrics()), opened_at_(epoch_seconds()) {
  try {
    fs::create_directories(folder);
    if (is_users_file(path_, has_our_events(run_))) leave_users_file();
    std::optional<std::int64_t> first_step;
    if (resumed_step || !is_present(path_)) {
      first_step = resumed_step.value_or(0) == 0 ? 0 : *resumed_step + 1;
      drop_lines_from(path_, *first_step);
    }
    events_.emplace(run_.tensorboard(), first_step);
    lines_.emplace(path_);
    if (fs::is_regular_file(path_)) bytes_ = fs::file_size(path_);
  } catch (const std::system_error& error) {
    complain(error);
  }
}

void MetricsFile::leave_users_file() {
  const fs::path other = other_place(run_.root() / "metrics.jsonl");
  if (other == path_) return;
  log_warning(in_quotes(shown_path(path_)),
              " has lines that are not dtrain's, so the metrics go to ",
              in_quotes(shown_path(other)));
  std::string own;
  const MappedFile content(path_);
  for (std::string_view rest = content.bytes(); contains(rest, "\n");) {
    const std::string_view line = rest.substr(0, rest.find('\n') + 1);
    if (is_our_line(line) && line.ends_with("}\n")) own += line;
    rest.remove_prefix(line.size());
  }
  replace_file(path_ = other, own, Durability::kProcessCrash);
  if (lines_) lines_.emplace(path_);
}

// The program may begin a file of this name only after its training has begun.
void MetricsFile::check_still_ours() {
  std::error_code is_no_file;
  if (const auto bytes = fs::file_size(path_, is_no_file); is_no_file || bytes == bytes_) return;
  if (is_users_file(path_, /*may_be_empty=*/false)) leave_users_file();
  bytes_ = fs::file_size(path_);
}

void MetricsFile::append(const Json& line, const Scalars& scalars) {
  try {
    check_still_ours();
    if (lines_) bytes_ += lines_->append(line).size();
    write_events(line, scalars);
  } catch (const std::system_error& error) {
    complain(error);
  }
}

void MetricsFile::merge(const Json& line, const Scalars& scalars) {
  const auto last = last_steps_.find(line.at("split"));
  try {
    check_still_ours();
    const bool may_be_there = last == last_steps_.end() || line.at("step") <= last->second;
    if (lines_ && may_be_there && merge_into_earlier(line)) return write_events(line, scalars);
  } catch (const std::system_error& error) {
    complain(error);
  }
  std::int64_t& highest = last_steps_.try_emplace(line["split"], line["step"]).first->second;
  highest = std::max(highest, line["step"].get<std::int64_t>());
  append(line, scalars);
}

// The search goes back to the first line of the split that is not later. A program that repeats a
// second step of an earlier process has been started again, and will repeat the later ones too, so
// those go. A single step shows nothing: it may be an evaluation that comes with every start.
bool MetricsFile::merge_into_earlier(const Json& line) {
  const std::int64_t step = line.at("step");
  const std::string split = to_text(line.at("split"));
  const MappedFile content(path_);
  std::string_view rest = content.bytes();
  std::vector<std::string_view> kept;  // the last line first
  std::optional<std::size_t> changed_from;
  std::size_t kept_when_changed = 0;
  std::int64_t highest = step;
  std::string merged;
  bool has_dropped = false;
  const auto first_repeated = first_repeated_.find(line["split"]);
  const bool is_going_over =
      first_repeated != first_repeated_.end() && first_repeated->second < step;
  while (!rest.empty()) {
    const std::string_view text = kept.emplace_back(pop_line(rest));
    Json found = contains(text, split) && is_our_line(text) ? parse_shallow(text) : Json();
    if (!found.is_object() || found.value("split", Json()) != line["split"] ||
        !found.value("step", Json()).is_number_integer())
      continue;
    if (found["step"] < step) break;
    const bool is_repeated =
        found.value("time", Json()) < opened_at_ && have_a_figure_in_common(line, found);
    if (found["step"] == step) {
      if (is_repeated) first_repeated_.try_emplace(line["split"], step);
      found.update(line);
      kept.back() = merged = to_text(found) + '\n';
    } else if (is_repeated && is_going_over) {
      kept.pop_back();
      has_dropped = true;
    } else {
      highest = std::max(highest, found["step"].get<std::int64_t>());
      continue;
    }
    std::tie(changed_from, kept_when_changed) = std::pair(rest.size(), kept.size());
    if (!merged.empty()) break;
  }
  last_steps_[line["split"]] = highest;
  if (!changed_from) return false;

  std::string end;
  while (kept_when_changed > 0) end += kept[--kept_when_changed];
  replace_end(path_, *changed_from, end);
  bytes_ = *changed_from + end.size();
  if (has_dropped) events_.emplace(run_.tensorboard(), step);
  return !merged.empty();
}

void MetricsFile::write_events(const Json& line, const Scalars& scalars) {
  Scalars tagged;
  for (const auto& [name, value] : scalars)
    tagged[strf("{}/{}", line.at("split").get<std::string>(), name)] = value;
  if (events_) events_->write(line.at("step"), tagged);
}

void MetricsFile::complain(const std::exception& error) {
  if (!std::exchange(has_complained_, true))
    log_warning(error.what(), "; training goes on, but metrics are lost");
}

}  // namespace dtrain::detail
