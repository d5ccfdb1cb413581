#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "dtrain/error.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::runtime {

/// A rank that the others waited for has gone, or has not come in time.
class LostRank : public PeerError {
 public:
  LostRank(const std::string& message, bool is_still_there)
      : PeerError(message), is_silent(is_still_there) {}

  bool is_silent;
};

/// The sockets over which the ranks that save together talk, apart from the program's own
/// collectives. The ranks of a machine talk to one of them, and that one talks to rank 0.
///
/// All calls but `forget` are collectives. They throw LostRank on every rank that is still there,
/// and so does each later call.
class Tree {
 public:
  using Duration = std::chrono::steady_clock::duration;

  struct Options {
    int rank = 0;
    int size = 1;
    Duration timeout = std::chrono::minutes(30);  ///< The program's own.
    /// Returns rank 0's text, by the program's own means. It is called once.
    std::function<std::string(const std::string&)> broadcast;
  };

  /// Rank 0 listens at `address` until all have come. `on_loss` is called before LostRank is
  /// thrown.
  Tree(const Options& options, const ListeningAddress& address,
       std::function<void(const LostRank&)> on_loss);
  ~Tree();
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Disks may take longer than the program's timeout allows.
  enum class Wait { kForRanks, kForDisks };
  using Merge = std::function<void(std::string_view part)>;

  /// Gives `merge` what each rank below this one passes on, in any order, and then asks `pass_on`
  /// for its own. Rank 0's goes to all ranks. Errors name the `subject`, such as "the check-in".
  std::string exchange(const std::string& subject, Wait wait, const Merge& merge,
                       const std::function<std::string()>& pass_on);

  /// These three wait for disks. The first returns rank 0's, and the second only on rank 0.
  std::string broadcast(const std::string& bytes);
  std::vector<std::string> gather(const std::string& bytes);
  std::vector<std::string> all_gather(const std::string& bytes);

  /// For a forked child, whose copies of the sockets would hide its parent's death.
  void forget();

 private:
  using Time = std::chrono::steady_clock::time_point;
  struct Frame;
  struct Link;
  struct Round;

  void join(const Options& options, const ListeningAddress& address);
  void greet_parent(const std::string& token, const Round& round);
  void admit(const std::vector<UniqueFd>& listeners, const std::string& token, const Round& round);
  std::vector<int> take_arrivals(std::list<Link>& strangers, const Round& round);
  bool listen(Time deadline);
  std::optional<Frame> next_from(Link& link, Round& round);
  void collect(Round& round, const Merge& merge);
  std::string await_answer(Round& round);
  void tell_children(const Frame& frame);
  [[noreturn]] void fail(const Frame& loss);
  [[noreturn]] void miss(int rank, const Round& round);
  [[noreturn]] void lose(const Link& link, const std::string& subject);
  std::string collect_all(const std::string& bytes, bool is_for_all);

  int rank_;
  int size_;
  Duration timeout_;
  std::unique_ptr<Link> parent_;
  std::list<Link> children_;
  std::int64_t rounds_ = 0;
  std::function<void(const LostRank&)> on_loss_;
  std::optional<LostRank> loss_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace dtrain::runtime
