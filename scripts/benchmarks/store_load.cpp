// Loads a TCPStore server on loopback and prints the microseconds per round, in which each client
// sends one request and reads its reply. Usage: store-load PORT CLIENTS ROUNDS add|barrier
#include <chrono>
#include <iostream>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include "dtrain/files.h"
#include "rendezvous/store_protocol.h"

int main(int argc, char** argv) {
  namespace asio = boost::asio;
  using namespace dtrain::store;
  if (argc != 5) return 2;
  const auto port = static_cast<std::uint16_t>(std::stoi(argv[1]));
  const int count = std::stoi(argv[2]);
  const int rounds = std::stoi(argv[3]);
  const bool is_barrier = std::string_view(argv[4]) == "barrier";

  dtrain::raise_descriptor_limit();
  asio::io_context io;
  std::vector<asio::ip::tcp::socket> clients;
  const auto exchange = [&](const std::string& request, std::size_t reply_bytes) {
    std::array<char, 8> reply{};
    for (auto& client : clients) asio::write(client, asio::buffer(request));
    for (auto& client : clients) asio::read(client, asio::buffer(reply, reply_bytes));
  };
  while (std::ssize(clients) < count) {
    clients.emplace_back(io).connect({asio::ip::address_v4::loopback(), port});
    clients.back().set_option(asio::ip::tcp::no_delay(true));
  }
  exchange(encode({.op = Op::kValidate, .number = kMagic}) + encode({.op = Op::kPing}), 4);

  const auto start = std::chrono::steady_clock::now();
  const std::string prefix = std::to_string(start.time_since_epoch().count()) + "/";
  for (int round = 0; round < rounds; ++round) {
    const std::string key = prefix + std::to_string(is_barrier ? round : round % 100);
    exchange(encode({is_barrier ? Op::kBarrier : Op::kAdd, {key}, {}, count}), is_barrier ? 1 : 8);
  }
  std::cout << std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                       .count() /
                   rounds
            << '\n';
}
