#include "runtime/session/ownership.h"

#include "tests/unit/scenario.h"

namespace dtrain::runtime {
namespace {

using launch::scenario::Event;

/// A directory in which processes come and go. Its folders are numbered from 1.
class FolderStory final : public launch::scenario::Story {
  void tell(const Event& event) override {
    const std::map<std::string, std::function<void()>> verbs{
        {"directory", [&] { folders_.clear(); }},
        {"old_folder",
         [&] { folders_.push_back({.is_adoptable = event.integer("fits", 1) == 1}); }},
        {"launch", [&] { begin(event, {launch_.id + "+", 0, event.text("command")}); }},
        {"restart", [&] { begin(event, {launch_.id, launch_.attempt + 1, launch_.target}); }},
        {"next_command", [&] { begin(event, launch_); }},
        {"train", [&] { train(event); }},
        {"keep_running", [&] { folders_.at(last_).is_busy = true; }},
        {"finish", [&] { folders_.at(last_).owner.value().is_finished = true; }}};
    verbs.at(event.verb)();
  }

  void begin(const Event& event, const Launch& next) {
    if (event.verb == "launch") is_named_ = event.integer("resume") == 1;
    if (event.verb != "restart" || !event.text("command").empty()) command_ = event.text("command");
    launch_ = next;
    trainings_ = 0;
    for (Candidate& folder : folders_) folder.is_used = false;
  }

  void train(const Event& event) {
    const Training training{.program = command_.substr(0, command_.find(' ')),
                            .command = command_,
                            .settings = {{"lr", event.text("lr")}},
                            .source = event.text("edit"),
                            .lines = event.text("line"),
                            .text = event.text("text"),
                            .round = event.text("round"),
                            .may_repeat = event.integer("in_while") == 1,
                            .number = trainings_++,
                            .seed = event.text("seed"),
                            .state = event.text("weights"),
                            .data = event.text("data"),
                            .world_size = event.integer("ranks", 1)};
    for (Candidate& folder : folders_) folder.is_of_this_run = is_named_;
    const auto [kind, index] = choose_folder(training, launch_, folders_);
    const std::array words{"go on in", "start afresh in", "refuse, for another job has",
                           "refuse, for it may or may not be that of"};
    line_ = strf("{} folder {}", words.at(static_cast<std::size_t>(kind)), index + 1);
    if (kind == Choice::Kind::kBusy || kind == Choice::Kind::kAmbiguous) return;
    folders_.resize(std::max(folders_.size(), (last_ = index) + 1));
    folders_[index] = {.owner = Owner{training, launch_}, .is_used = true};
  }

  launch::Time deadline() const override { return launch::kNever; }
  void tick() override {}
  std::vector<std::string> take_actions() override { return {std::exchange(line_, "")}; }

  std::vector<Candidate> folders_;
  Launch launch_;
  std::string command_;
  bool is_named_ = false;
  int trainings_ = 0;
  std::size_t last_ = 0;
  std::string line_;
};

TEST(Ownership, PlaysItsScenarios) {
  launch::scenario::expect_all_play_as_written<FolderStory>("folder");
}

TEST(Ownership, EachFoldFindsItsOwnFolderWhicheverFoldsARestartSkips) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    test::Dice dice(seed);
    // A fold shows in the loop's variable, or else only in its first weights.
    const bool has_variable = dice.one_in(2);
    std::vector<Candidate> folders;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const Launch launch{"launch", attempt};
      for (Candidate& folder : folders) folder.is_used = false;
      const std::size_t last = std::max<std::size_t>(folders.size(), 1) - 1 + dice.below(3);
      for (std::size_t fold = 0, number = 0; fold <= last; ++fold) {
        const bool is_known = fold < folders.size();
        if (is_known && folders[fold].owner.value().is_finished && dice.one_in(2)) continue;
        const Training training{.round = has_variable ? std::to_string(fold) : "",
                                .may_repeat = !has_variable,
                                .number = static_cast<int>(number++),
                                .seed = has_variable ? "" : "0",
                                .state = std::to_string(has_variable ? dice.below(99) : fold)};
        const Choice choice = choose_folder(training, launch, folders);
        ASSERT_EQ(choice.index, fold) << "seed " << seed;
        ASSERT_EQ(choice.kind, is_known ? Choice::Kind::kGoOn : Choice::Kind::kAfresh);
        folders.resize(std::max(folders.size(), fold + 1));
        folders[fold] = {.owner = Owner{training, launch, "", fold < last}, .is_used = true};
      }
    }
  }
}

TEST(Ownership, OnlyARestartRepeatsABreakAtTheRestoredStep) {
  const Owner owner{.launch = {"a", 0}, .breaks = {{"first", 10}, {"second", 20}, {"third", 30}}};
  EXPECT_THAT(breaks_to_repeat(owner, {"a", 1}, 20), testing::SizeIs(2));
  EXPECT_THAT(breaks_to_repeat(owner, {"b", 0}, 20),
              testing::ElementsAre(testing::Field(&Break::place, "first")));
}

}  // namespace
}  // namespace dtrain::runtime
