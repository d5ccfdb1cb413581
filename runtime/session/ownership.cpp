#include "runtime/session/ownership.h"

#include <algorithm>
#include <functional>

namespace dtrain::runtime {
namespace {

bool are_known_to_differ(const std::string& one, const std::string& other) {
  return !one.empty() && !other.empty() && one != other;
}

/// A setting that only one has may be a default of another release of PyTorch.
std::optional<std::string> first_other_setting(const Training& one, const Training& other) {
  for (const auto& [name, value] : one.settings) {
    const auto found = other.settings.find(name);
    if (found != other.settings.end() && found->second != value) return name;
  }
  return std::nullopt;
}

/// The owners that may be the same training, as they are narrowed down.
class Search {
 public:
  Search(const Training& training, const Launch& launch, const std::vector<Candidate>& candidates)
      : me_(training), launch_(launch), all_(candidates) {
    for (const Candidate& one : candidates) {
      if (!one.owner || one.is_used) continue;
      const Training& other = one.owner->training;
      if (must_go_on(one) || (other.command == me_.command && !first_other_setting(me_, other)))
        left_.push_back(&one);
    }
    narrow_by_command();
    narrow_by_place();
    prefer([this](const Training& other) { return !first_other_setting(me_, other); });
    prefer([this](const Training& other) { return other.data == me_.data; });
    prefer([this](const Training& other) { return other.state == me_.state; });
  }

  std::optional<Choice> result() const {
    if (std::ranges::all_of(left_, [this](const Candidate* one) { return began_otherwise(*one); }))
      return std::nullopt;
    const auto index = static_cast<std::size_t>(left_[0] - all_.data());
    if (left_.size() == 1)
      return Choice{left_[0]->is_busy ? Choice::Kind::kBusy : Choice::Kind::kGoOn, index};
    // Where nobody has asked to go on, a new folder loses nothing and guesses nothing.
    if (!must_go_on(*left_[0])) return std::nullopt;
    return Choice{Choice::Kind::kAmbiguous, index};
  }

 private:
  using Test = std::function<bool(const Training&)>;

  bool is_restart(const Candidate& one) const { return launch_.is_restart_of(one.owner->launch); }

  bool must_go_on(const Candidate& one) const {
    return is_restart(one) || (one.is_of_this_run && one.owner->launch.id != launch_.id);
  }

  /// Keeps those that pass, and returns true, if there are any.
  bool prefer(const Test& passes) {
    const auto fails = [&](const Candidate* one) { return !passes(one->owner->training); };
    if (std::ranges::all_of(left_, fails)) return false;
    std::erase_if(left_, fails);
    return true;
  }

  // A shell script may run several commands in one launch, and skip those that are done.
  void narrow_by_command() {
    if (prefer([this](const Training& other) { return other.command == me_.command; })) return;
    const bool is_same_program =
        prefer([this](const Training& other) { return other.program == me_.program; });
    const bool were_several = std::ranges::any_of(left_, [this](const Candidate* one) {
      return one->owner->training.command != left_[0]->owner->training.command;
    });
    std::erase_if(left_, [&](const Candidate* one) {
      const bool is_replaced = is_same_program || one->owner->launch.target != launch_.target;
      return one->is_busy ||
             (one->owner->is_finished && (is_restart(*one) || were_several || !is_replaced));
    });
  }

  void narrow_by_place() {
    std::erase_if(left_,
                  [this](const Candidate* one) { return one->owner->training.round != me_.round; });
    const auto has_number = [this](const Training& other) { return other.number == me_.number; };
    if (prefer([this](const Training& other) {
          return other.source == me_.source && other.lines == me_.lines;
        }))
      return;
    // The program has been edited, which moves its lines or changes their text.
    for (const auto mark : {&Training::text, &Training::lines}) {
      if (!prefer([&](const Training& other) {
            return other.source != me_.source && other.*mark == me_.*mark;
          }))
        continue;
      if (!me_.may_repeat) prefer(has_number);
      return;
    }
    // It is another program, or the same one that has come by another branch.
    std::erase_if(left_, [&](const Candidate* one) {
      const Training& other = one->owner->training;
      const bool is_unchanged = other.source == me_.source && other.command == me_.command;
      return !has_number(other) || (is_unchanged && one->owner->is_finished);
    });
  }

  /// Fingerprints say something only where they would repeat.
  bool began_otherwise(const Candidate& one) const {
    const Training& other = one.owner->training;
    const bool differs =
        other.world_size == me_.world_size && !other.seed.empty() && !me_.seed.empty() &&
        (are_known_to_differ(other.state, me_.state) || are_known_to_differ(other.data, me_.data));
    if (!must_go_on(one))
      return differs && (other.seed == me_.seed || one.owner->is_finished || one.is_busy);
    return one.owner->is_finished && me_.may_repeat &&
           (differs || (is_restart(one) && first_other_setting(me_, other)));
  }

  const Training& me_;
  const Launch& launch_;
  const std::vector<Candidate>& all_;
  std::vector<const Candidate*> left_;
};

}  // namespace

Choice choose_folder(const Training& training, const Launch& launch,
                     const std::vector<Candidate>& candidates) {
  if (const auto found = Search(training, launch, candidates).result()) return *found;
  const auto open = std::ranges::find_if(candidates, [](const Candidate& one) {
    return (one.is_adoptable || one.is_vacant) && !one.is_used && !one.is_busy;
  });
  const bool adopts = open != candidates.end() && open->is_adoptable;
  return {adopts ? Choice::Kind::kGoOn : Choice::Kind::kAfresh,
          static_cast<std::size_t>(open - candidates.begin())};
}

std::string describe_difference(const Training& training, const Training& other) {
  if (training.command != other.command) return "another command";
  if (const auto name = first_other_setting(training, other)) return "another " + *name;
  if (training.round != other.round || training.lines != other.lines)
    return "another place in the program";
  return "other first weights or data";
}

std::vector<Break> breaks_to_repeat(const Owner& owner, const Launch& launch,
                                    std::int64_t restored_step) {
  std::vector<Break> breaks = owner.breaks;
  const bool is_restart = launch.is_restart_of(owner.launch);
  std::erase_if(breaks, [&](const Break& one) {
    return one.step > restored_step || (one.step == restored_step && !is_restart);
  });
  return breaks;
}

}  // namespace dtrain::runtime
