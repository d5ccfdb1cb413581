#include <cstring>
#include <future>
#include <numeric>

#include <nlohmann/json.hpp>

#include "runtime/checkpoint/rank_file.h"
#include "runtime/transfer/save.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

using formats::Element;
using Values = std::vector<std::int32_t>;

/// In these tests each element's value is its index in the whole tensor.
Values values_of(const Shape& whole, const Region& region) {
  Values values;
  for (std::int32_t index = 0; index < count_elements(whole); ++index) {
    const Shape& extents = region.shape.size() == 1 ? Shape{count_elements(whole)} : whole;
    bool is_inside = true;
    std::int64_t rest = index;
    for (std::size_t dim = extents.size(); dim-- > 0; rest /= extents[dim]) {
      const std::int64_t at = (rest % extents[dim]) - region.offset[dim];
      is_inside = is_inside && at >= 0 && at < region.shape[dim];
    }
    if (is_inside) values.push_back(index);
  }
  return values;
}

std::unique_ptr<MemoryFile> snapshot_of(const std::vector<Piece>& pieces) {
  const RankFileLayout layout = lay_out(pieces);
  std::string content = layout.header;
  content.resize(layout.bytes);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Values values = values_of(pieces[i].type.shape, pieces[i].region);
    std::ranges::copy(std::as_bytes(std::span(values)),
                      reinterpret_cast<std::byte*>(content.data()) + layout.positions[i]);
  }
  return std::make_unique<MemoryFile>("test", content);
}

Values read(CheckpointReader& reader, const Region& region, const std::string& name = "x") {
  Values values(static_cast<std::size_t>(count_elements(region.shape)));
  reader.read(name, region, {reinterpret_cast<char*>(values.data()), 4 * values.size()});
  return values;
}

/// Part `index` of `count`, cut along `dim`, or as a range if that is no dimension.
Region cut(const Shape& whole, std::size_t dim, std::int64_t index, std::int64_t count) {
  Region region =
      dim < whole.size() ? Region{Shape(whole.size()), whole} : Region::all_of({{}, whole});
  if (dim >= whole.size()) dim = 0;
  const std::int64_t extent = region.shape[dim];
  region.offset[dim] = extent * index / count;
  region.shape[dim] = (extent * (index + 1) / count) - region.offset[dim];
  return region;
}

class CountingFiles final : public CheckpointFiles {
 public:
  CountingFiles(const fs::path& folder, std::size_t& count) : files_(folder), count_(count) {}
  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override {
    count_ += bytes.size();
    files_.read(file, position, bytes);
  }
  std::optional<fs::path> path_of(const std::string& /*file*/) const override { return {}; }

 private:
  LocalFiles files_;
  std::size_t& count_;
};

class Checkpoint : public testing::Test {
 protected:
  SaveRequest request(const Shape& shape, std::size_t dim, int ranks) {
    SaveRequest all{++last_step, {.step = last_step, .world_size = ranks}, folder.root(), {2}};
    for (int rank = 0; rank < ranks; ++rank) {
      const Piece spare{"spare", {Element::kI32, {3}}, Region::range(0, 3), /*is_spare=*/true};
      const Piece piece{"x", {Element::kI32, shape}, cut(shape, dim, rank, ranks)};
      MemoryFiles files{{FileName{rank}.id(), snapshot_of({spare, piece})}};
      if (has_frozen) {
        files[FileName{rank, "f"}.id()] =
            snapshot_of({{"frozen", piece.type, cut(shape, 0, rank, ranks)}});
      }
      all.snapshots[rank] = std::bind_front(open_files, files, Selection::kStored);
    }
    return all;
  }

  CheckpointReader open_latest() {
    const fs::path path = folder.list().at(0).path;
    return {open_checkpoint(path), std::make_unique<CountingFiles>(path, bytes_read)};
  }

  test::TemporaryFolder temporary;
  CheckpointFolder folder{temporary.path() / "checkpoints"};
  bool has_frozen = false;
  std::int64_t last_step = 0;
  std::size_t bytes_read = 0;
};

TEST_F(Checkpoint, AnyCutCanBeReadAsAnyOther) {
  test::Dice dice(1);
  for (int round = 0; round < 60; ++round) {
    Shape shape(dice.below(4));
    for (std::int64_t& extent : shape) extent = 1 + static_cast<std::int64_t>(dice.below(7));
    const int ranks = 1 + static_cast<int>(dice.below(4));
    ASSERT_TRUE(save_at_home(request(shape, dice.below(4), ranks), nullptr, {}).is_saved);
    CheckpointReader reader = open_latest();
    EXPECT_EQ(reader.find("spare"), nullptr);
    for (std::size_t dim = 0; dim <= shape.size(); ++dim) {
      for (std::int64_t index = 0; index < 3; ++index) {
        const Region wanted = cut(shape, dim, index, 3);
        ASSERT_EQ(read(reader, wanted), values_of(shape, wanted)) << "round " << round;
      }
    }
  }
  EXPECT_EQ(folder.list().size(), 2);
}

TEST_F(Checkpoint, AReaderTakesLittleMoreThanItsOwnBytesAndChecksThoseAll) {
  const Shape shape{1 << 19};
  ASSERT_TRUE(save_at_home(request(shape, 0, 1), nullptr, {}).is_saved);
  const Region third = cut(shape, 0, 2, 4);
  CheckpointReader reader = open_latest();
  EXPECT_EQ(read(reader, third), values_of(shape, third));
  EXPECT_LE(bytes_read, (4 * third.shape[0]) + (129 << 10)) << "its header has a block too";

  const fs::path file = folder.path_of(1) / FileName{0}.text();
  const std::string intact = read_file(file);
  EXPECT_EQ(read_manifest(folder.path_of(1)).files.begin()->second.crc32, crc32_of(intact));
  const std::uint64_t first =
      intact.find(std::string("\0\0\0\0\1\0\0\0\2", 9)) + (4 * third.offset[0]);
  for (const std::uint64_t at :
       {first, first + 200'000, first + (4 * third.shape[0]) - 1, 20UL, intact.size() - 1}) {
    std::string altered = intact;
    altered[at] ^= 1;
    replace_file(file, altered, Durability::kProcessCrash);
    CheckpointReader again = open_latest();
    EXPECT_THROW(read(again, third), DamagedCheckpoint);
  }
}

TEST_F(Checkpoint, NodesWithAndWithoutTheFolderDeliverAndReadBack) {
  const Shape shape{30, 1000};
  has_frozen = true;
  TransferServer server({"127.0.0.1", "127.0.0.1"}, {.key = "key", .folder = folder.root()});
  SaveRequest home;
  const auto from_afar = [&](int rank, const fs::path& seen_as) {
    SaveRequest part = home;
    part.folder = seen_as;
    part.snapshots = {{rank, home.snapshots.extract(rank).mapped()}};
    return std::async(std::launch::async, save_from_afar, part, server.endpoint(),
                      std::stop_token());
  };
  for (int save = 0; save < 2; ++save) {
    home = request(shape, 1, 3);
    auto sharing = from_afar(1, folder.root());
    auto streaming = from_afar(2, temporary.path() / "elsewhere");
    EXPECT_TRUE(save_at_home(home, &server, {}).is_saved);
    EXPECT_TRUE(sharing.get().is_saved && streaming.get().is_saved);
  }
  const auto is_linked = [](const fs::path& file) { return fs::hard_link_count(file) == 2; };
  EXPECT_EQ(std::ranges::count_if(read_directory(folder.path_of(2)), is_linked), 3);
  CheckpointReader latest = open_latest();
  EXPECT_EQ(read(latest, cut(shape, 1, 0, 2), "frozen"), values_of(shape, cut(shape, 1, 0, 2)));
  EXPECT_FALSE(fs::exists(temporary.path() / "elsewhere"));

  const std::string name = folder.path_of(1).filename();
  const auto remote = [&](const ServerEndpoint& endpoint, const std::string& checkpoint) {
    CheckpointReader reader(open_checkpoint(folder.path_of(1)),
                            std::make_unique<RemoteFiles>(endpoint, checkpoint));
    return read(reader, cut(shape, 0, 1, 2));
  };
  EXPECT_EQ(remote(server.endpoint(), name), values_of(shape, cut(shape, 0, 1, 2)));
  EXPECT_THROW(remote({server.endpoint().node, "another"}, name), ConnectionError);
  EXPECT_THROW(remote(server.endpoint(), name + "/../" + name), ConnectionError);
}

TEST_F(Checkpoint, ASaveThatLacksANodeLeavesTheEarlierOnesAndNothingElse) {
  ASSERT_TRUE(save_at_home(request({5}, 0, 1), nullptr, {}).is_saved);
  TransferServer server({"127.0.0.1", "127.0.0.1"}, {.key = "key", .folder = folder.root()});
  SaveRequest home = request({5}, 0, 2);
  home.snapshots.erase(1);
  Peer(server.endpoint().node, "key").begin_delivery(home.ticket, 1);
  const SaveResult result = save_at_home(home, &server, {});
  EXPECT_FALSE(result.is_saved);
  EXPECT_THAT(result.warning, testing::HasSubstr("that of step 1 is still there"));

  const std::stop_source abandoned;
  abandoned.request_stop();
  ++home.ticket;
  EXPECT_FALSE(save_at_home(home, &server, abandoned.get_token()).is_saved);
  EXPECT_THAT(read_directory(folder.root()), testing::ElementsAre(folder.path_of(1)));
}

TEST_F(Checkpoint, AShardMayBeSeveralBoxesAndAnOverlapDoesNotMakeUpForAGap) {
  const TensorType type{Element::kI32, {4, 6}};
  const auto columns = [&](std::int64_t first, std::int64_t count) {
    return Piece{"x", type, {{0, first}, {4, count}}};
  };
  const auto save = [&](const std::vector<Piece>& pieces) {
    SaveRequest one = request({1}, 0, 1);
    const MemoryFiles files{{FileName{0}.id(), snapshot_of(pieces)}};
    one.snapshots[0] = std::bind_front(open_files, files, Selection::kStored);
    EXPECT_TRUE(save_at_home(one, nullptr, {}).is_saved);
    return open_latest();
  };
  CheckpointReader whole = save({columns(4, 2), columns(0, 1), columns(1, 3)});
  EXPECT_EQ(read(whole, Region::all_of(type)), values_of(type.shape, Region::all_of(type)));
  CheckpointReader torn = save({columns(0, 3), columns(2, 3)});
  EXPECT_THROW(read(torn, Region::all_of(type)), DamagedCheckpoint);
}

TEST_F(Checkpoint, ARankOpensOnlyItsOwnFileAndTheManifestNamesATensorOnce) {
  const Shape shape{64, 10};
  ASSERT_TRUE(save_at_home(request(shape, 0, 64), nullptr, {}).is_saved);
  CheckpointReader reader = open_latest();
  EXPECT_EQ(read_manifest(folder.path_of(1)).groups.size(), 1);
  for (int rank = 0; rank < 63; ++rank) fs::remove(folder.path_of(1) / FileName{rank}.text());
  EXPECT_EQ(read(reader, cut(shape, 0, 63, 64)), values_of(shape, cut(shape, 0, 63, 64)));
}

TEST_F(Checkpoint, AStepThatIsSavedAgainStaysWholeAndKeepsTheUsersFiles) {
  has_frozen = true;
  ASSERT_TRUE(save_at_home(request({5}, 0, 1), nullptr, {}).is_saved);
  replace_file(folder.path_of(1) / "notes.txt", "mine", Durability::kProcessCrash);
  last_step = 0;
  SaveRequest failing = request({7}, 0, 2);
  failing.snapshots[1] = []() -> std::vector<RankFile> { throw std::runtime_error("no"); };
  EXPECT_FALSE(save_at_home(failing, nullptr, {}).is_saved);
  EXPECT_EQ(open_latest().type_of("x").shape, Shape{5});
  last_step = 0;
  ASSERT_TRUE(save_at_home(request({6}, 0, 1), nullptr, {}).is_saved);
  EXPECT_EQ(open_latest().type_of("x").shape, Shape{6});
  EXPECT_EQ(read_directory(folder.path_of(1)).size(), 4);
  for (int more = 0; more < 2; ++more) save_at_home(request({6}, 0, 1), nullptr, {});
  EXPECT_THAT(read_directory(folder.path_of(1)),
              testing::ElementsAre(folder.path_of(1) / "notes.txt"));
}

TEST_F(Checkpoint, TheLinkFollowsTheBestWhichIsNeverPruned) {
  for (const auto& [loss, best] :
       {std::pair(3.0, 1), {1.0, 2}, {2.0, 2}, {4.0, 2}, {5.0, 2}, {1.0, 6}}) {
    SaveRequest next = request({5}, 0, 1);
    next.info.score = {"loss", loss, /*lower_is_better=*/true};
    ASSERT_TRUE(save_at_home(next, nullptr, {}).is_saved);
    EXPECT_EQ(open_checkpoint(folder.root() / "best").info.step, best);
  }
  EXPECT_EQ(folder.list().size(), 2);
}

}  // namespace
}  // namespace dtrain::runtime
