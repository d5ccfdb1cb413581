#include "runtime/session/session.h"

#include <nlohmann/json.hpp>

#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"
#include "python/native/object.h"
#include "runtime/ipc/fields.h"
#include "runtime/rank/progress.h"

namespace dtrain::python {
namespace {

// Snapshots may take 2% of the time. A tenth of that is left for what is too small to be timed.
constexpr double kSnapshotShare = 0.018;

runtime::CheckIn::Duration duration_in(const Json& seconds) {
  return std::chrono::duration_cast<runtime::CheckIn::Duration>(
      std::chrono::duration<double>(seconds.get<double>()));
}

std::optional<std::string> name_in(const Json& name) {
  return name.is_null() ? std::nullopt : std::optional(name.get<std::string>());
}

runtime::HeldTensor held_tensor(const Json& fields) {
  enum Field {
    kName,
    kElement,
    kShape,
    kOrder,
    kBox,
    kIsAlike,
    kIsSpare,
    kMustBeFinite,
    kWeight,
    kRest
  };
  using Holders = runtime::HeldTensor::Holders;
  const auto element = formats::safetensors_element(fields.at(kElement).get<std::string>());
  if (!element) throw std::invalid_argument("a tensor has no stored type");
  const runtime::TensorType type{*element, fields.at(kShape), fields.at(kOrder)};
  const Json& box = fields.at(kBox);
  Holders holders = fields.at(kIsSpare) == true ? Holders::kAnotherToo : Holders::kThisRank;
  if (fields.at(kIsAlike) == true) holders = Holders::kAllAlike;
  return {fields.at(kName),
          type,
          box.is_null() ? runtime::Region::all_of(type) : runtime::Region{box.at(0), box.at(1)},
          holders,
          fields.at(kMustBeFinite),
          fields.at(kWeight),
          fields.at(kRest)};
}

/// Asks python/dtrain/_exchange.py for all that a session needs to know of the program's objects.
class PythonState final : public runtime::State {
 public:
  explicit PythonState(Callback ask) : ask_(std::move(ask)) {}

  runtime::Training identify() override {
    runtime::Training training;
    read_fields(ask("identify"), training);
    return training;
  }

  bool fits(runtime::CheckpointReader reader, const std::string& name) override {
    const std::unique_ptr<Object> checkpoint = wrap_reader(std::move(reader), name);
    return ask("fits", {{"reader", address_of(checkpoint.get())}});
  }

  void load(runtime::CheckpointReader reader, const std::string& name) override {
    const std::unique_ptr<Object> checkpoint = wrap_reader(std::move(reader), name);
    ask("load", {{"reader", address_of(checkpoint.get())}});
  }

  Listing list(bool divides) override {
    const Json reply = ask("list_tensors", {{"divides", divides}});
    Listing listing{
        .memory = {memory_at<const char*>(reply.at(0)), reply.at(1).get<std::size_t>()}};
    if (reply.at(2).is_null()) return listing;
    std::ranges::transform(reply[2], std::back_inserter(listing.tensors.emplace()), held_tensor);
    return listing;
  }

  // Python lets go by itself, when its call returns.
  void release() override {}
  bool can_keep_apart() const override { return true; }

  Inspection inspect_on_device(const std::vector<std::size_t>& tensors, bool checks) override {
    const Json reply = ask("inspect_on_device", {{"tensors", tensors}, {"checks", checks}});
    return {reply.at(0), name_in(reply.at(1)), duration_in(reply.at(2))};
  }

  void read_from_device(runtime::Share::Origin from, std::span<char> bytes) override {
    ask("read_from_device", {{"tensor", from.tensor},
                             {"first_byte", from.first_byte},
                             {"address", address_of(bytes.data())},
                             {"size", bytes.size()}});
  }

  void begin_device_copy(const runtime::Share& share, const runtime::Share::Places& places,
                         std::span<char> slot, const std::vector<std::size_t>& replicas) override {
    Json parts = Json::array();
    for (std::size_t piece = 0; piece < places.size(); ++piece) {
      const auto [tensor, first_byte] = share.origins()[piece];
      const std::span<char> place = places[piece];
      if (!place.empty())
        parts.push_back({tensor, first_byte, place.size(), place.data() - slot.data()});
    }
    has_slots_ = true;
    ask("begin_device_copy", {{"parts", parts},
                              {"replicas", replicas},
                              {"address", address_of(slot.data())},
                              {"size", slot.size()}});
  }

  DeviceCopy await_device_copy() override {
    const Json reply = ask("await_device_copy");
    return {name_in(reply.at(0)), reply.at(1), reply.at(2)};
  }

  bool overlaps() const override { return true; }
  std::chrono::duration<double> end_device_copy() override {
    return duration_in(ask("end_device_copy"));
  }

  void forget_slots() override {
    if (std::exchange(has_slots_, false)) ask("forget_slots");
  }

  std::string show(const std::string& name) const override { return strf("'{}'", name); }

  std::string take_lines(bool all) override { return ask("take_lines", {{"everything", all}}); }

  void write_lines(const std::map<int, std::string>& lines) override {
    Json by_rank = Json::array();
    for (const auto& entry : lines) by_rank.push_back(entry.second);
    ask("write_lines", {{"by_rank", by_rank}});
  }

 private:
  Json ask(const std::string& name, const Json& arguments = Json::object()) const {
    return ask_(name, arguments);
  }

  Callback ask_;
  bool has_slots_ = false;
};

runtime::Session::Options options_in(const Json& arguments, const Callback& ask) {
  const auto broadcast = [ask](const std::string& text) {
    return decode_path(ask("broadcast", {{"text", encode_path(text)}})).native();
  };
  return {.ranks = {arguments.at("rank"), arguments.at("size"),
                    duration_in(arguments.at("timeout")), broadcast},
          .job_rank = arguments.at("rank"),
          .folder = decode_path(arguments.at("folder")),
          .keep = arguments.at("keep"),
          .pace = {arguments.at("every_steps"), arguments.at("every_seconds"), kSnapshotShare,
                   /*watches_loss=*/false, arguments.at("keep_every")},
          .takes_snapshots = arguments.at("snapshots")};
}

class Session final : public Object {
 public:
  Session(const Json& arguments, const Callback& ask)
      : state_(ask), session_(options_in(arguments, ask), state_) {
    own_slot().has_checkpointer = 1;
  }

  Json call(const std::string& name, const Json& arguments) override {
    if (name == "check_in") return check_in(arguments);
    if (name == "restore") return restore();
    if (name == "wait_for_disk") return session_.wait_for_disk();
    if (name == "comparing_seconds") return session_.comparing_seconds();
    if (name == "any") return session_.any(arguments.at("condition"));
    if (name == "unite") {
      const auto names = session_.unite(arguments.at("names"));
      return names ? Json(*names) : Json();
    }
    if (name == "save_last_snapshot") return session_.save_last_snapshot();
    if (name == "repeats_break") {
      const auto step = session_.repeats_break(arguments.at("place"));
      return step ? Json(*step) : Json();
    }
    if (name == "begin_steps") session_.begin_steps(arguments.at("step"));
    if (name == "owe_save") session_.owe_save();
    if (name == "finish") session_.finish();
    if (name == "save") session_.save();
    if (name == "save_within") session_.save_within(arguments.at("step"));
    if (name == "save_what_is_there") session_.save_what_is_there();
    if (name == "save_apart") session_.save_apart();
    if (name == "note_break") session_.note_break(arguments.at("place"), arguments.at("step"));
    if (name == "release_signals") session_.release_signals();
    if (name == "close") session_.close(arguments.at("is_finished"));
    if (name == "leave") session_.leave();
    if (name == "forget") session_.forget();
    return {};
  }

  bool end_step(std::int64_t step) {
    report_step(step + 1);
    report_alive();
    return session_.end_step(step);
  }

 private:
  Json restore() {
    const std::int64_t step = session_.restore();
    return {{"step", step},
            {"folder", encode_path(session_.claim().folder)},
            {"metrics", encode_path(session_.claim().metrics)},
            {"has_breaks", session_.has_breaks_to_repeat()}};
  }

  Json check_in(const Json& arguments) {
    session_.note_counting(duration_in(arguments.at("counting")));
    const runtime::CheckIn::Decision decision =
        session_.check_in(arguments.at("place"), arguments.at("has_left"));
    session_.act(/*must_save=*/false);
    return {{"signal", decision.stop_signal},
            {"step", session_.step()},
            {"is_saved", decision.save},
            {"is_postponed", decision.is_postponed},
            {"all_have_left", decision.common_step.has_value()},
            {"checks_in_at_next_pass", decision.checks_in_at_next_pass}};
  }

  PythonState state_;
  runtime::Session session_;
};

}  // namespace

std::unique_ptr<Object> make_session(const Json& arguments, const Callback& callback) {
  return std::make_unique<Session>(arguments, callback);
}

bool end_step(Object& session, std::int64_t step) {
  return static_cast<Session&>(session).end_step(step);
}

}  // namespace dtrain::python
