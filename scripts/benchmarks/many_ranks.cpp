// What a checkpoint and a check-in cost with many ranks, which are simulated. It prints JSON.
//
//   many-ranks commit FOLDER RANKS    writes a checkpoint of Llama 70B under FSDP2, with Adam
//   many-ranks restore FOLDER RANKS   does what rank 0 does to resume from that
//   many-ranks check-in RANKS         has a thread for each rank
//
// The tensors have their true rows but a thousandth of their columns, which no bookkeeping depends
// on. Only rank 0's file has content.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <future>
#include <iostream>
#include <latch>

#include "dtrain/text.h"
#include "runtime/checkpoint/draft.h"
#include "runtime/checkpoint/rank_file.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/ipc/wire.h"
#include "runtime/rank/cgroups.h"
#include "runtime/session/check_in.h"
#include "runtime/storage/tree.h"

namespace {

using namespace dtrain;
using namespace dtrain::runtime;

constexpr int kRanksOfNode = 8;
thread_local std::size_t bytes_sent = 0;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

std::int64_t peak_kibibytes() { return number_after(read_file("/proc/self/status"), "VmHWM:"); }

std::vector<Piece> pieces_of(int rank, int ranks) {
  std::map<std::string, Shape> weights{
      {"embed", {128256, 8}}, {"norm", {8192}}, {"head", {128256, 8}}};
  const std::map<std::string, Shape> block{
      {"self_attn.q_proj", {8192, 8}},     {"self_attn.k_proj", {1024, 8}},
      {"self_attn.v_proj", {1024, 8}},     {"self_attn.o_proj", {8192, 8}},
      {"mlp.gate_proj", {28672, 8}},       {"mlp.up_proj", {28672, 8}},
      {"mlp.down_proj", {8192, 28}},       {"input_layernorm", {8192}},
      {"post_attention_layernorm", {8192}}};
  for (int layer = 0; layer < 80; ++layer) {
    for (const auto& [name, shape] : block)
      weights[strf("model.layers.{}.{}.weight", layer, name)] = shape;
  }
  std::vector<Piece> pieces;
  const std::string own = rank == 0 ? "" : strf("ranks/{}/", rank);
  for (const auto& [name, shape] : weights) {
    const std::string state = "optimizer/state/" + name;
    pieces.push_back({own + state + "/step", {formats::Element::kF32}, Region::range(0, 1)});
    const std::int64_t rows = (shape[0] + ranks - 1) / ranks;
    Region box{Shape(shape.size()), shape};
    box.offset[0] = rank * rows;
    box.shape[0] = std::min(rows, shape[0] - box.offset[0]);
    if (box.shape[0] <= 0) continue;
    for (const std::string& path : {"model/" + name, state + "/exp_avg", state + "/exp_avg_sq"})
      pieces.push_back({path, {formats::Element::kF32, shape}, box});
  }
  return pieces;
}

StoredFile write_first_file(const fs::path& folder, int ranks) {
  const RankFileLayout layout = lay_out(pieces_of(0, ranks));
  std::string content = layout.header;
  content.resize(layout.bytes);
  const MemoryFile snapshot("snapshot", content);
  const FileToStore file(RankFile(FileName{}.id(), snapshot.path()));
  StoredFile stored;
  write_new_file(folder / FileName{}.text(),
                 [&](const ByteSink& write) { stored = file.copy_to(write); });
  return stored;
}

void commit(const fs::path& root, int ranks) {
  const CheckpointFolder folder(root);
  Draft draft(folder, 1);
  StoredFile stored = write_first_file(draft.path(), ranks);
  Manifest manifest{.info = {.step = 1, .world_size = ranks}};
  double at_home = 0;
  for (int first = 0; first < ranks; first += kRanksOfNode) {
    Manifest of_node;
    for (int rank = first; rank < first + kRanksOfNode; ++rank) {
      stored.path = FileName{rank}.text();
      if (rank > 0) replace_file(draft.path() / stored.path, "", Durability::kProcessCrash);
      fs::resize_file(draft.path() / stored.path, stored.bytes);
      std::vector<PlacedPiece> placed;
      for (Piece& piece : pieces_of(rank, ranks)) placed.push_back({std::move(piece)});
      of_node.add(stored.path, stored, placed);
    }
    const std::string delivery = wire::encode(of_node);
    const double began = cpu_seconds();
    manifest.merge(wire::decode<Manifest>(delivery));
    at_home += cpu_seconds() - began;
  }
  const double began = cpu_seconds();
  draft.commit(manifest);
  folder.prune(1, {2});
  std::cout << strf(R"({{"seconds": {}, "manifest_bytes": {}}})", at_home + cpu_seconds() - began,
                    fs::file_size(draft.path() / "manifest.json"));
}

void restore(const fs::path& root, int ranks) {
  const std::vector<Piece> wanted = pieces_of(0, ranks);
  const std::int64_t before = peak_kibibytes();
  const double began = cpu_seconds();
  const fs::path path = CheckpointFolder(root).list().at(0).path;
  const std::string broadcast = wire::encode(open_checkpoint(path));
  CheckpointReader reader(wire::decode<Manifest>(broadcast), std::make_unique<LocalFiles>(path));
  const std::size_t tensors = reader.list("").size();
  for (const Piece& piece : wanted) {
    std::string bytes(count_bytes(piece.type, piece.region), '\0');
    reader.read(piece.name, piece.region, bytes);
  }
  std::cout << strf(R"({{"seconds": {}, "megabytes": {}, "tensors": {}}})", cpu_seconds() - began,
                    static_cast<double>(peak_kibibytes() - before) * 1024e-6, tensors);
}

void check_in(int ranks) {
  raise_descriptor_limit();
  const auto descriptors = [] { return std::ssize(list_directory("/proc/self/fd")); };
  const auto before = descriptors();
  std::promise<std::string> root;
  const std::shared_future<std::string> told = root.get_future();
  std::latch counted(1);
  const auto run = [&](int rank) {
    const auto broadcast = [&](const std::string& text) {
      if (rank == 0) root.set_value(text);
      return told.get();
    };
    Tree tree({rank, ranks, std::chrono::minutes(5), broadcast}, {"127.0.0.1", "127.0.0.1"},
              [](auto&) {});
    bytes_sent = 0;
    tree.exchange(
        "the check-in", Tree::Wait::kForRanks, [](auto) {},
        [&] {
          return rank == 0 ? wire::encode(CheckIn::Decision()) : wire::encode(CheckIn::Vote());
        });
    const std::pair found(bytes_sent, rank == 0 ? descriptors() - before : 0);
    rank == 0 ? counted.count_down() : counted.wait();
    return found;
  };
  std::vector<std::future<std::pair<std::size_t, std::ptrdiff_t>>> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads[rank] = std::async(std::launch::async, run, rank);
  const auto [from_root, open] = threads[0].get();
  std::cout << strf(R"({{"bytes": {}, "descriptors": {}}})",
                    threads.back().get().first + (from_root / (ranks - 1)),
                    static_cast<double>(open) / (ranks - 1));
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  const ssize_t sent = ::syscall(SYS_sendto, socket, bytes, count, flags, nullptr, 0);
  bytes_sent += static_cast<std::size_t>(std::max<ssize_t>(sent, 0));
  return sent;
}

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const int ranks = std::stoi(arguments.at(arguments.size() - 1));
  if (arguments[0] == "commit") commit(arguments.at(1), ranks);
  if (arguments[0] == "restore") restore(arguments.at(1), ranks);
  if (arguments[0] == "check-in") check_in(ranks);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
