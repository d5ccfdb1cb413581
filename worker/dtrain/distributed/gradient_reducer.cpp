#include "dtrain/distributed/gradient_reducer.h"

#include <algorithm>
#include <limits>
#include <map>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

// Releases after 2.10 take a list of bucket sizes as well.
constexpr bool kHasTheArgumentsOf2Point10 = std::is_constructible_v<
    c10d::Reducer, std::vector<at::Tensor>, std::vector<std::vector<std::size_t>>,
    c10::intrusive_ptr<c10d::ProcessGroup>, std::vector<bool>, std::int64_t, bool, bool,
    std::unordered_map<std::size_t, std::string>, std::int64_t, bool, bool>;
using LaterArguments = std::conditional_t<kHasTheArgumentsOf2Point10, std::tuple<>,
                                          std::tuple<std::vector<std::int64_t>>>;

constexpr std::int64_t kNotReached = std::numeric_limits<std::int64_t>::min();

std::int64_t bucket_cap(const DdpOptions& options) {
  return static_cast<std::int64_t>(options.bucket_cap_mb * (1 << 20));
}

std::int64_t first_bucket_cap(const DdpOptions& options) {
  return std::min<std::int64_t>(bucket_cap(options), c10d::kDefaultFirstBucketBytes);
}

// Backward reaches the last layers first, and a small first bucket gets reduction going early.
std::vector<std::vector<std::size_t>> plan_buckets(const TrainableParameters& parameters,
                                                   const DdpOptions& options) {
  std::vector<std::int64_t> indices;
  for (auto index = std::ssize(parameters.tensors); index-- > 0;) indices.push_back(index);
  return std::get<0>(c10d::compute_bucket_assignment_by_size(
      {parameters.tensors.rbegin(), parameters.tensors.rend()},
      {static_cast<std::size_t>(first_bucket_cap(options)),
       static_cast<std::size_t>(bucket_cap(options))},
      parameters.is_sparse, indices));
}

}  // namespace

/// Sends a bucket in a smaller type when it is ready, and takes it back at the end of backward.
class GradientReducer::Hook final : public c10d::CommHookInterface {
 public:
  Hook(Group group, GradCompression compression)
      : group_(std::move(group)), type_(type_for(compression)) {}

  c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
    const at::Tensor& buffer = bucket.getBuffer();
    std::vector<at::Tensor> sent{
        (buffer.is_sparse() ? buffer : buffer.to(type_)).div_(group_.size())};
    Flight flight{buffer, sent[0], group_.process_group()->allreduce(sent)};
    const auto index = static_cast<std::int64_t>(bucket.getIndex());
    flights_[index] = std::move(flight);
    auto ticket = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
    ticket->markCompleted(index);
    return ticket;
  }

  at::Tensor parseHookResult(const c10::IValue& ticket) override {
    const Flight flight = std::move(flights_.extract(ticket.toInt()).mapped());
    flight.work->wait();
    return flight.buffer.is_same(flight.received) ? flight.buffer
                                                  : flight.buffer.copy_(flight.received);
  }

 private:
  struct Flight {
    at::Tensor buffer;
    at::Tensor received;
    c10::intrusive_ptr<c10d::Work> work;
  };

  Group group_;
  at::ScalarType type_;
  std::map<std::int64_t, Flight> flights_;
};

template <class... Later>
GradientReducer::GradientReducer(const TrainableParameters& parameters, const Group& group,
                                 const DdpOptions& options, const std::tuple<Later...>& /*later*/)
    : c10d::Reducer(parameters.tensors, plan_buckets(parameters, options), group.process_group(),
                    parameters.is_sparse, bucket_cap(options), options.find_unused_parameters,
                    /*gradient_as_bucket_view=*/true, /*param_names=*/{}, first_bucket_cap(options),
                    /*skip_all_reduce_unused_params=*/false,
                    /*use_python_reducer=*/false, Later()...),
      names_(parameters.names),
      group_(group) {}

GradientReducer::GradientReducer(const TrainableParameters& parameters, const Group& group,
                                 const DdpOptions& options)
    : GradientReducer(parameters, group, options, LaterArguments()) {
  has_rebuilt_bucket_ = true;
  // LibTorch's zero_grad throws on a gradient that autograd knows as a view. These share the
  // bucket's memory without being one.
  for (Bucket& bucket : buckets_) {
    for (std::size_t i = 0; i < bucket.bucket_views_in.size(); ++i) {
      bucket.bucket_views_in[i] = bucket.bucket_views_in[i].variable_data();
      if (bucket.variables[i].grad().defined())
        bucket.variables[i].mutable_grad() = bucket.bucket_views_in[i];
    }
  }
  if (options.grad_compress != GradCompression::kNone)
    register_comm_hook(std::make_unique<Hook>(group, options.grad_compress));
}

void GradientReducer::expect_backward(const std::vector<at::Tensor>& outputs) {
  prepare_for_backward(find_unused_parameters_ ? outputs : std::vector<at::Tensor>{});
  std::ranges::fill(backward_stats_, kNotReached);  // each gradient leaves its time here
}

void GradientReducer::check_all_were_used() {
  if (!require_finalize_ || next_bucket_ == buckets_.size()) return;
  std::vector<bool> was_reached(names_.size());
  for (std::size_t i = 0; i < names_.size(); ++i)
    was_reached[i] = backward_stats_[i] != kNotReached;
  refuse_unused(names_, was_reached, group_, find_unused_parameters_);
}

void refuse_unused(const std::vector<std::string>& names, const std::vector<bool>& was_reached,
                   const Group& group, bool were_sought) {
  constexpr std::size_t kMostNamed = 8;
  std::vector<std::string> unused;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (!was_reached[i]) unused.push_back(names[i]);
  }
  if (const std::size_t count = unused.size(); count > kMostNamed) {
    unused.resize(kMostNamed);
    unused.push_back(strf("and {} more", count - kMostNamed));
  }
  throw InputError(
      strf("no gradient reached {} on rank {}, so the ranks' gradients were not averaged; {}",
           printable(join(unused, ", ")), group.job_rank(),
           were_sought ? "let the loss use every output of the model"
                       : "use or freeze them, or set find_unused_parameters"));
}

}  // namespace dtrain::detail
