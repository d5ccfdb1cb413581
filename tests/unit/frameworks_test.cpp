#include "launcher/plan/frameworks.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::UnorderedElementsAre;

TEST(PythonSource, FindsImportsHoweverTheyAreWritten) {
  const PythonSource source = scan_python(
      "\xEF\xBB\xBFimport a.b as c, d\r\n"
      "try: import e; from f . g import (h as i,  # (import comment\n j)\n"
      "def k():\n\tfrom .. import l\n\tfrom .m import *\n\timport \\\r\n n\n"
      "x = 'import string' \"\"\"\nimport docs\n\"\"\" + 'it\\'s'\n"
      "importlib = yield from o\nimport last");
  EXPECT_THAT(source.imports, UnorderedElementsAre("a.b", "d", "e", "f.g", "f.g.h", "f.g.j", "..",
                                                   "..l", ".m", "n", "last"));
  EXPECT_TRUE(source.has_import("a"));
  EXPECT_FALSE(source.has_import("las"));
  EXPECT_FALSE(scan_python("# use_spmd()\n'use_spmd'").uses_spmd);
}

TEST(PythonSource, NoLineOfNoiseHidesTheNextImport) {
  test::Dice dice(11);
  for (int round = 0; round < 2000; ++round) {
    const std::string noise = dice.text(30, "fromip .,()[]:;#' \t\xC3=");
    if (noise.find("'''") != std::string::npos) continue;
    EXPECT_TRUE(scan_python(noise + "\nimport jax\n").has_import("jax")) << noise;
    EXPECT_NO_THROW(scan_python(dice.text(60, "\"'\\\n\r#(") + dice.bytes(20)));
  }
}

TEST(Frameworks, AProgramThatMayUseTorchDistributedIsLeftOpen) {
  for (const auto& [code, expected] : std::vector<std::pair<const char*, Framework>>{
           {"import horovod.torch, torch.utils.data.distributed", Framework::kHorovod},
           {"from mpi4py import MPI\nimport horovod.torch", Framework::kHorovod},
           {"from mpi4py import MPI", Framework::kMpi},
           {"import mpi4py, jaxtyping", Framework::kAuto},
           {"import jax.numpy as jnp", Framework::kJax},
           {"import torch_xla", Framework::kXla},
           {"import torch.distributed, torch_xla.distributed.xla_backend", Framework::kXla},
           {"import torch.distributed, torch_xla", Framework::kAuto},
           {"from torch import distributed; import horovod.torch", Framework::kAuto},
           {"import torch, jax\ntorch.distributed.init_process_group()", Framework::kAuto},
           {"from mpi4py import MPI\nimport lightning", Framework::kAuto}})
    EXPECT_EQ(recognise_framework(scan_python(code)), expected) << code;
}

TEST(Frameworks, HorovodsCrossRanksCountTheNodesThatHaveTheLocalRank) {
  test::Dice dice(2);
  for (int round = 0; round < 100; ++round) {
    Placement placement{.node_count = 1 + static_cast<int>(dice.below(6))};
    for (int node = 0; node < placement.node_count; ++node)
      placement.uneven_ranks.push_back(1 + static_cast<int>(dice.below(4)));
    std::map<int, std::vector<Environment>> by_local_rank;
    for (const int ranks : placement.uneven_ranks) {
      for (int local = 0; local < ranks; ++local) {
        by_local_rank[local].push_back(
            place_variables(Framework::kHorovod, {.ranks = ranks}, placement, {}, local));
      }
      ++placement.node_rank;
    }
    for (const auto& [local, members] : by_local_rank) {
      for (std::size_t at = 0; at < members.size(); ++at) {
        EXPECT_EQ(members[at].at("HOROVOD_CROSS_RANK"), std::to_string(at));
        EXPECT_EQ(members[at].at("HOROVOD_CROSS_SIZE"), std::to_string(members.size()));
      }
    }
  }
}

}  // namespace
}  // namespace dtrain::launch
