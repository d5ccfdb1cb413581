#include "launcher/job/control_server.h"

#include <fcntl.h>

#include <cstring>

namespace dtrain::launch {

using namespace std::chrono_literals;

ControlServer::ControlServer(asio::io_context& io, const fs::path& run_dir, Callbacks callbacks)
    : io_(io), callbacks_(std::move(callbacks)) {
  if (UniqueFd listener = listen_on_abstract_socket(control::address_of(run_dir))) {
    acceptor_.emplace(io, std::move(listener), std::bind_front(&ControlServer::admit, this));
  } else {
    const std::string why = std::strerror(errno);
    callbacks_.warn("dtrain status and dtrain stop will not reach this job: " + why);
  }
}

void ControlServer::admit(UniqueFd socket) {
  if (!is_own_user(socket.get())) return;
  const auto question = questions_.emplace(questions_.end(), io_);
  const auto hang_up = [this, question] { questions_.erase(question); };
  question->alarm.set_in(10s, hang_up);
  question->client.emplace(
      io_, std::move(socket),
      frames_of<control::Request>(
          [this, question](const control::Request& one) { serve(*question, one); }),
      hang_up);
}

void ControlServer::serve(Question& question, const control::Request& request) {
  const auto await_nodes = [&](Duration patience) {
    question.alarm.set_in(patience, [this, &question] {
      question.expected = 0;
      answer_if_complete(question);
    });
  };
  question.answered.clear();
  if (const auto* const depth = std::get_if<Depth>(&request)) {
    await_nodes(*depth == Depth::kStacks ? 4s : 1s);
    question.depth = *depth;
    question.answer.emplace<Survey>();
    question.expected = callbacks_.on_survey(*depth);
  } else if (const auto* const profile = std::get_if<ProfileRequest>(&request)) {
    await_nodes(from_seconds(profile->patience));
    int& world_size = question.answer.emplace<Profiles>().world_size;
    world_size = callbacks_.on_profile(*profile);
    const std::vector<int>& ranks = profile->ranks;
    const bool is_possible = std::ranges::all_of(ranks, [&](int one) { return one < world_size; });
    question.expected = !is_possible ? 0 : ranks.empty() ? world_size : std::ssize(ranks);
  } else {
    // The client waits for the socket to close, which it is to do only when this process ends.
    ::fcntl(question.client->fd(), F_DUPFD_CLOEXEC, 0);
    return callbacks_.on_stop();
  }
  answer_if_complete(question);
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
    answer_if_complete(question);
  }
}

void ControlServer::answer_if_complete(Question& question) {
  if (!question.expected || std::ssize(question.answered) < *question.expected) return;
  question.expected.reset();
  question.alarm.cancel();
  if (auto* const survey = std::get_if<Survey>(&question.answer)) callbacks_.complete(*survey);
  std::visit([&](const auto& one) { question.client->send(one); }, question.answer);
}

}  // namespace dtrain::launch
