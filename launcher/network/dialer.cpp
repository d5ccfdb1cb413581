#include "launcher/network/dialer.h"

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;
using asio::ip::tcp;
using boost::system::error_code;

}  // namespace

Dialer::Dialer(asio::io_context& io, DialOptions options, Callbacks callbacks)
    : io_(io),
      options_(std::move(options)),
      callbacks_(std::move(callbacks)),
      deadline_(Clock::now() + options_.patience),
      tell_at_(Clock::now() + 1s),
      socket_(io),
      alarm_(io) {
  alarm_.set_in(0s, [this] { begin_round(); });
}

// A name server may take seconds to answer, and this thread must not wait for it.
void Dialer::begin_round() {
  problem_ = "the name does not resolve";
  const auto look_up = [hosts = options_.hosts] {
    std::deque<std::string> found;
    for (const std::string& host : hosts)
      std::ranges::copy(resolve_host(host), std::back_inserter(found));
    return found;
  };
  const auto dial = [this](std::deque<std::string> found) {
    untried_ = std::move(found);
    try_next();
  };
  if (std::ranges::all_of(options_.hosts, is_numeric)) return dial(look_up());
  background_.run(look_up, std::function<void(std::deque<std::string>)>(lifetime_.guard(dial)));
}

void Dialer::try_next() {
  if (untried_.empty()) {
    const Time now = Clock::now();
    if (now >= deadline_) return callbacks_.on_closed({problem_});
    if (now >= tell_at_) {
      tell_at_ = now + 30s;
      callbacks_.on_waiting(problem_);
    }
    pause_ = std::min<Duration>(2 * pause_, 100ms);
    return alarm_.set_in(pause_, [this] { begin_round(); });
  }
  error_code error;
  const tcp::endpoint target(asio::ip::make_address(untried_.front(), error), options_.port);
  untried_.pop_front();
  socket_ = tcp::socket(io_);
  if (!error) socket_.open(target.protocol(), error);
  if (!error && !options_.source_address.empty())
    socket_.bind({asio::ip::make_address(options_.source_address), 0}, error);
  if (error) return on_connected(error);
  alarm_.set_in(4s, [this] { socket_.close(); });  // time for two lost SYNs
  socket_.async_connect(
      target, lifetime_.guard([this](const error_code& result) { on_connected(result); }));
}

void Dialer::on_connected(const error_code& error) {
  alarm_.cancel();
  error_code ignored;
  // Dialling a free port of our own machine can connect the socket to itself.
  const bool is_real =
      socket_.is_open() && socket_.local_endpoint(ignored) != socket_.remote_endpoint(ignored);
  if (error || !is_real) {
    problem_ = error && error != asio::error::operation_aborted ? error.message() : "no answer";
    socket_.close(ignored);
    return try_next();
  }
  socket_.set_option(tcp::no_delay(true), ignored);
  link_ = std::make_unique<Link>(
      io_, UniqueFd(socket_.release()), Link::Side::kClient, options_.secret,
      Link::Callbacks{
          .on_ready =
              [this] {
                is_ready_ = true;
                callbacks_.on_ready();
              },
          .on_message = callbacks_.on_message,
          .on_closed = [this](const Link::Closure& closure) { on_link_closed(closure); }});
}

void Dialer::on_link_closed(const Link::Closure& closure) {
  if (is_ready_ || (closure.is_final && untried_.empty())) return callbacks_.on_closed(closure);
  problem_ = closure.reason;
  try_next();
}

}  // namespace dtrain::launch
