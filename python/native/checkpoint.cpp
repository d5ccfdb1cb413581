#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "python/native/object.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::python {
namespace {

/// Turns the failures of a checkpoint that the user has named into messages that name it too.
template <class Action>
auto naming_damage(const std::string& name, const Action& action) {
  try {
    return action();
  } catch (const runtime::DamagedCheckpoint& damage) {
    throw InputError(strf("{} is damaged: {}", name, damage.what()));
  }
}

class Checkpoint final : public Object {
 public:
  /// A restore tries an earlier checkpoint after damage, and so must tell that from other errors.
  Checkpoint(runtime::CheckpointReader reader, std::string name, bool is_being_restored)
      : reader_(std::move(reader)), name_(std::move(name)), is_being_restored_(is_being_restored) {}

  Json call(const std::string& name, const Json& arguments) override {
    if (name == "describe") {
      const runtime::CheckpointInfo& info = reader_.info();
      return {{"name", name_}, {"step", info.step}, {"world_size", info.world_size}};
    }
    const auto answer = [&] {
      Json found;
      runtime::reading(name_, [&] { found = name == "list" ? list(arguments) : read(arguments); });
      return found;
    };
    return is_being_restored_ ? answer() : naming_damage(name_, answer);
  }

 private:
  // A list of pairs, because adding to a JSON object that keeps its order takes linear time.
  Json list(const Json& arguments) {
    Json found = Json::array();
    for (const auto& [name, type] : reader_.list(arguments.at("prefix"))) {
      const auto& [element, shape, order] = type;
      found.push_back(
          Json::array({name, Json::array({formats::safetensors_name(element), shape, order})}));
    }
    return found;
  }

  Json read(const Json& arguments) {
    const Json& region = arguments.at("region");
    reader_.read(
        arguments.at("name"), {region.at(0), region.at(1)},
        {memory_at<char>(arguments.at("address")), arguments.at("bytes").get<std::size_t>()});
    return {};
  }

  runtime::CheckpointReader reader_;
  std::string name_;
  bool is_being_restored_;
};

fs::path find_checkpoint(const fs::path& path) {
  refuse_url(path, "the checkpoint");
  if (is_checkpoint(path)) return fs::absolute(path);
  if (std::error_code ignored; fs::is_regular_file(path, ignored))
    throw InputError(strf("{} is a file; name a checkpoint's folder", in_quotes(shown_path(path))));
  if (const auto latest = runtime::latest_checkpoint_in(path)) return *latest;
  throw InputError(
      strf("there is no checkpoint in {}; name a folder such as step-00000100, the folder that "
           "holds those, or a run directory",
           in_quotes(shown_path(path))));
}

}  // namespace

std::unique_ptr<Object> open_checkpoint(const Json& arguments) {
  try {
    const fs::path path = find_checkpoint(decode_path(arguments.at("path")));
    const std::string name = runtime::name_of_checkpoint(path);
    runtime::CheckpointReader reader = naming_damage(name, [&] {
      return runtime::CheckpointReader(runtime::open_checkpoint(path),
                                       std::make_unique<runtime::LocalFiles>(path));
    });
    return std::make_unique<Checkpoint>(std::move(reader), name, /*is_being_restored=*/false);
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

std::unique_ptr<Object> wrap_reader(runtime::CheckpointReader reader, std::string name) {
  return std::make_unique<Checkpoint>(std::move(reader), std::move(name),
                                      /*is_being_restored=*/true);
}

}  // namespace dtrain::python
