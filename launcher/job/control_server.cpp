#include "launcher/job/control_server.h"

#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include "runtime/ipc/wire.h"

namespace dtrain::launch {

using boost::system::error_code;
using namespace std::chrono_literals;

ControlServer::ControlServer(asio::io_context& io, const fs::path& run_dir, Callbacks callbacks)
    : io_(io), callbacks_(std::move(callbacks)) {
  try {
    asio::local::stream_protocol::acceptor listener(io, control::address_of(run_dir),
                                                    /*reuse_addr=*/false);
    acceptor_.emplace(io, UniqueFd(listener.release()),
                      std::bind_front(&ControlServer::admit, this));
  } catch (const boost::system::system_error& error) {
    callbacks_.warn("dtrain status and dtrain stop will not reach this job: " +
                    error.code().message());
  }
}

void ControlServer::admit(UniqueFd socket) {
  if (!runtime::is_own_user(socket.get())) return;
  const auto client =
      std::make_shared<Socket>(io_, asio::local::stream_protocol(), socket.release());
  const auto request = std::make_shared<char>();
  client->async_read_some(asio::buffer(request.get(), 1),
                          lifetime_.guard([this, client, request](const error_code&, std::size_t) {
                            serve(client, *request);
                          }));
}

void ControlServer::serve(const std::shared_ptr<Socket>& client, char request) {
  if (request == control::kAskStop) {
    client->release();  // it closes when this process ends, which is what the client waits for
    callbacks_.on_stop();
  } else if (request == control::kAskSurvey || request == control::kAskStacks) {
    survey(client, request == control::kAskStacks ? Depth::kStacks : Depth::kCollectives);
  } else if (request == control::kAskProfile) {
    const auto bytes = std::make_shared<std::string>();
    asio::async_read(*client, asio::dynamic_buffer(*bytes, 1 << 20),
                     lifetime_.guard([this, client, bytes](const error_code&, std::size_t) {
                       try {
                         profile(client, wire::decode<ProfileRequest>(*bytes));
                       } catch (const wire::MalformedMessage&) {
                         client->close();
                       }
                     }));
  }
}

ControlServer::Question& ControlServer::await_nodes(const std::shared_ptr<Socket>& client,
                                                    Duration patience) {
  const auto question = questions_.emplace(questions_.end(), io_, client);
  question->alarm.set_in(patience, [this, question] { answer(question); });
  return *question;
}

void ControlServer::survey(const std::shared_ptr<Socket>& client, Depth depth) {
  Question& question = await_nodes(client, depth == Depth::kStacks ? 4s : 1s);
  question.depth = depth;
  question.expected = callbacks_.on_survey(depth);
  answer_complete_questions();
}

void ControlServer::profile(const std::shared_ptr<Socket>& client, const ProfileRequest& request) {
  Question& question = await_nodes(client, from_seconds(request.patience));
  Profiles& profiles = question.answer.emplace<Profiles>();
  profiles.world_size = callbacks_.on_profile(request);
  const bool is_possible =
      std::ranges::all_of(request.ranks, [&](int rank) { return rank < profiles.world_size; });
  const int asked =
      request.ranks.empty() ? profiles.world_size : static_cast<int>(request.ranks.size());
  question.expected = is_possible ? asked : 0;
  answer_complete_questions();
}

void ControlServer::on_report(NodeId node, const NodeReport& report) {
  for (Question& question : questions_) {
    auto* const survey = std::get_if<Survey>(&question.answer);
    auto* const profiles = std::get_if<Profiles>(&question.answer);
    if (const auto* const seen = std::get_if<RanksInspected>(&report);
        seen != nullptr && survey != nullptr && seen->depth >= question.depth &&
        question.answered.insert(node).second) {
      if (seen->attempt != survey->attempt) *survey = {seen->attempt};
      survey->ranks.insert(survey->ranks.end(), seen->ranks.begin(), seen->ranks.end());
    } else if (const auto* const done = std::get_if<RankProfiled>(&report);
               done != nullptr && profiles != nullptr &&
               question.answered.insert(done->rank).second) {
      profiles->ranks.push_back(*done);
    } else if (std::holds_alternative<NodeQuiet>(report) && question.expected) {
      question.expected = 0;
    }
  }
  answer_complete_questions();
}

void ControlServer::answer_complete_questions() {
  for (auto next = questions_.begin(); next != questions_.end();) {
    const auto question = next++;
    if (question->expected && std::ssize(question->answered) >= *question->expected)
      answer(question);
  }
}

void ControlServer::answer(Questions::iterator question) {
  if (auto* const survey = std::get_if<Survey>(&question->answer)) callbacks_.complete(*survey);
  const auto reply = std::make_shared<std::string>(
      std::visit([](const auto& one) { return wire::encode(one); }, question->answer));
  asio::async_write(*question->client, asio::buffer(*reply),
                    [client = question->client, reply](const error_code&, std::size_t) {});
  questions_.erase(question);
}

}  // namespace dtrain::launch
