#include "dtrain/config/resume.h"

#include <algorithm>
#include <map>

#include "dtrain/config/document.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

using Keys = std::initializer_list<std::string_view>;

// These decide the shape of the state, or which samples a step stands for.
constexpr Keys kFixed{"seed",
                      "folds",
                      "data.format",
                      "data.train_samples",
                      "data.channels",
                      "data.resize",
                      "model.name",
                      "model.channels",
                      "model.hidden",
                      "model.patch",
                      "model.width",
                      "model.depth",
                      "model.heads",
                      "loss.name",
                      "loss.hidden",
                      "loss.outputs",
                      "optimizer.name",
                      "train.drop_last",
                      "train.batch_size",
                      "loss.learn_temperature",
                      "data.test_share",
                      "data.validation",
                      "data.target",
                      "data.ignore",
                      "data.categorical",
                      "data.missing",
                      "data.context",
                      "model.positions",
                      "model.vocabulary"};

// These say how and where a run is carried out.
constexpr Keys kUnremarkable{"name", "launch.", "checkpoint.", "data.workers", "train.log_every"};

std::map<std::string, std::string> flatten(const std::string& yaml) {
  std::map<std::string, std::string> values;
  const Document document = parse_yaml(yaml);
  for (const Node& top : document.root.items) {
    if (top.kind != Node::Kind::kMap) values[top.key] = in_one_line(top);
    for (const Node& entry : top.items) values[top.key + "." + entry.key] = in_one_line(entry);
  }
  return values;
}

}  // namespace

std::vector<std::string> check_resumable(const std::string& saved, const std::string& current,
                                         const std::string& saved_in) {
  const auto now = flatten(current);
  std::vector<std::string> changes;
  std::vector<std::string> misfits;
  for (const auto& [key, before] : flatten(saved)) {
    const auto after = now.find(key);
    const auto covers = [&name = key](std::string_view start) { return name.starts_with(start); };
    if (after == now.end() || after->second == before || std::ranges::any_of(kUnremarkable, covers))
      continue;
    (std::ranges::count(kFixed, key) > 0 ? misfits : changes)
        .push_back(strf("{} was {} and is now {}", key, before, after->second));
  }
  if (misfits.empty()) return changes;
  throw InputError(strf("the config no longer fits {}: {}; undo that, or start a new run",
                        in_quotes(saved_in), join(misfits, "; ")));
}

}  // namespace dtrain::config
