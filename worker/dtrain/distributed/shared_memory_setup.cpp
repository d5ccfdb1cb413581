// Finds out which members can share memory, and connects them.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "dtrain/distributed/shared_memory_backend.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// The same for processes that the launcher puts on one node, and that see each other in /proc.
std::int64_t node_identity(const RankEnvironment& self) {
  std::error_code ignored;
  return static_cast<std::int64_t>(
      std::hash<std::string>{}(strf("{} {} {} {}", self.node_rank, ::getuid(),
                                    try_read_file("/proc/sys/kernel/random/boot_id").value_or(""),
                                    fs::read_symlink("/proc/self/ns/pid", ignored).native())));
}

std::vector<std::int64_t> swap_numbers(c10d::Backend& gloo, std::int64_t own) {
  std::vector<at::Tensor> input{at::full({1}, own, at::kLong)};
  const at::Tensor all = at::empty({gloo.getSize(), 1}, at::kLong);
  std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
  gloo.allgather(outputs, input)->wait();
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

/// The request of those `members` alone, of which this rank is one.
BackendRequest among(BackendRequest request, const std::vector<int>& members) {
  request.rank = static_cast<int>(std::ranges::find(members, request.rank) - members.begin());
  std::vector<int> job_ranks;
  job_ranks.reserve(members.size());
  for (const int member : members) job_ranks.push_back(request.job_ranks[member]);
  request.job_ranks = job_ranks;
  return request;
}

/// A collective. Returns whether every node has its segment; the first rank that has not says why.
bool share_memory(const BackendRequest& request, const std::vector<int>& neighbours,
                  SharedMemoryLinks& links) {
  const BackendRequest node = among(request, neighbours);
  std::string problem;
  UniqueFd file;
  try {
    if (node.size() > 1 && node.rank == 0) {
      file = duplicate(MemoryFile(Segment::kFileName, "").fd());
      Segment::reserve(file.get(), node.size());
    }
  } catch (const std::system_error& error) {
    problem = error.what();
    file.reset();
  }
  const std::int64_t offer = swap_numbers(
      *links.gloo, file ? (std::int64_t{::getpid()} << 32) | file.get() : 0)[neighbours[0]];
  try {
    const std::string path = strf("/proc/{}/fd/{}", offer >> 32, offer & 0xffffffff);
    if (offer != 0) {
      links.node = std::make_unique<Segment>(file ? std::move(file) : open_file(path, O_RDWR),
                                             node.rank, node.job_ranks, node.timeout);
    }
  } catch (const std::system_error& error) {
    problem = error.what();
  }
  const std::vector<std::int64_t> failures = swap_numbers(*links.gloo, problem.empty() ? 0 : 1);
  const auto first = std::ranges::find(failures, 1);
  if (first - failures.begin() == request.rank) {
    std::ignore = write_all(STDERR_FILENO,
                            strf("dtrain: {}; using Gloo, which is slower on one node\n", problem));
  }
  return first == failures.end();
}

}  // namespace

BackendPtr connect_shared_memory(const BackendRequest& request) {
  if (request.size() == 1) return make_shared_memory_backend(request, {});
  SharedMemoryLinks links{.gloo = connect_gloo(request)};
  const std::vector<std::int64_t> nodes = swap_numbers(*links.gloo, node_identity(request.self));
  std::vector<int> neighbours;
  std::vector<int> leaders;
  std::set<std::int64_t> seen;
  for (int member = 0; member < request.size(); ++member) {
    if (nodes[member] == nodes[request.rank]) neighbours.push_back(member);
    if (seen.insert(nodes[member]).second) leaders.push_back(member);
  }
  if (std::ssize(leaders) == request.size() || !share_memory(request, neighbours, links))
    return links.gloo;

  links.spans_nodes = leaders.size() > 1;
  if (links.spans_nodes && neighbours[0] == request.rank) {
    BackendRequest between = among(request, leaders);
    between.store = c10::make_intrusive<c10d::PrefixStore>("leaders", request.store);
    links.leaders = connect_gloo(between);
  }
  return make_shared_memory_backend(request, std::move(links));
}

}  // namespace dtrain::detail
