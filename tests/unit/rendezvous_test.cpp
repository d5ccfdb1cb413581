#include "launcher/plan/rendezvous.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using Role = Rendezvous::Role;

Environment srun(const char* task, const char* step = "0") {
  return {{"SLURM_JOB_ID", "77"},
          {"SLURM_STEP_ID", step},
          {"SLURM_STEP_NUM_TASKS", "3"},
          {"SLURM_PROCID", task},
          {"SLURM_JOB_NODELIST", "n[01-09]"},
          {"SLURM_STEP_NODELIST", "n[07-08],m1"},
          {"SLURM_JOB_NUM_NODES", "9"}};
}

TEST(Rendezvous, UnderSrunEveryNodeWorksOutTheSamePlace) {
  const Rendezvous first = plan_rendezvous({}, srun("0"), {});
  const Rendezvous last = plan_rendezvous({}, srun("2"), {});
  EXPECT_EQ(first.role, Role::kCoordinator);
  EXPECT_EQ(last.role, Role::kMember);
  EXPECT_EQ(last.node_rank, 2);
  EXPECT_EQ(last.nodes.max, 3);
  EXPECT_EQ(last.host, "n07");
  EXPECT_EQ(last.port, first.port);
  EXPECT_NE(plan_rendezvous({}, srun("0", "1"), {}).port, first.port);
  EXPECT_NE(plan_rendezvous({}, srun("0", "1"), {}).job_id, first.job_id);
}

TEST(Rendezvous, ABatchScriptWithoutSrunIsOneNode) {
  EXPECT_EQ(
      plan_rendezvous({}, {{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}, {})
          .nodes.max,
      1);
}

TEST(Rendezvous, TheShellOfSrunPtyIsOneNode) {
  Environment shell = srun("0");
  shell["SLURM_PTY_PORT"] = "40000";
  EXPECT_EQ(plan_rendezvous({}, shell, {}).nodes.max, 1);
  shell["SLURM_PROCID"] = "1";
  EXPECT_EQ(plan_rendezvous({}, shell, {}).nodes.max, 3);
}

TEST(Rendezvous, MpirunInAnAllocationMeetsOnTheAllocationsFirstNode) {
  Environment first{{"OMPI_COMM_WORLD_RANK", "0"},
                    {"OMPI_COMM_WORLD_SIZE", "3"},
                    {"SLURM_JOB_NODELIST", "n[01-03]"}};
  Environment other = first;
  other["OMPI_COMM_WORLD_RANK"] = "1";
  other["SLURM_STEP_NODELIST"] = "n[02-03]";
  EXPECT_EQ(plan_rendezvous({}, first, {}).host, "n01");
  EXPECT_EQ(plan_rendezvous({}, other, {}).host, "n01");
}

TEST(Rendezvous, AnIndexedJobGivesTheNodeRankAlone) {
  const auto plan = [](const LaunchOptions& options, const char* index) {
    return plan_rendezvous(options, {{"JOB_COMPLETION_INDEX", index}}, {});
  };
  const LaunchOptions two{.nnodes = "2", .master_addr = "job-0.job"};
  EXPECT_EQ(plan(two, "0").role, Role::kCoordinator);
  EXPECT_EQ(plan(two, "1").role, Role::kMember);
  EXPECT_EQ(plan(two, "1").node_rank, 1);
  EXPECT_EQ(plan(two, "1").port, 29500);
  // Each pod of a sweep is a job of its own.
  EXPECT_EQ(plan({}, "7").role, Role::kCoordinator);
  EXPECT_THAT(test::refusal([&] { plan({.nnodes = "2"}, "1"); }),
              testing::HasSubstr("--master-addr"));
  EXPECT_THAT(test::refusal([&] { plan(two, "-1"); }), testing::HasSubstr("JOB_COMPLETION_INDEX"));
}

TEST(Rendezvous, FlagsBeatTheScheduler) {
  EXPECT_EQ(plan_rendezvous({.standalone = true}, srun("2"), {}).nodes.max, 1);
  EXPECT_EQ(plan_rendezvous({.nnodes = "1"}, srun("2"), {}).role, Role::kCoordinator);
  const Rendezvous rendezvous =
      plan_rendezvous({.node_rank = 1, .master_addr = "head", .master_port = 5}, srun("2"), {});
  EXPECT_EQ(std::tuple(rendezvous.node_rank, rendezvous.host, rendezvous.port),
            std::tuple(1, "head", 5));
}

TEST(Rendezvous, MpiSaysWhoButNotAlwaysWhere) {
  Environment mpich{{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "1"}};
  EXPECT_THAT(test::refusal([&] { plan_rendezvous({}, mpich, {}); }),
              testing::HasSubstr("--master-addr"));
  mpich["MPI_LOCALNRANKS"] = "2";
  EXPECT_EQ(plan_rendezvous({}, mpich, {}).host, "127.0.0.1");
  const Environment open_mpi{{"OMPI_COMM_WORLD_RANK", "1"},
                             {"OMPI_COMM_WORLD_SIZE", "2"},
                             {"OMPI_MCA_orte_hnp_uri", "9.0;tcp://192.0.2.1,192.0.2.2:5"}};
  EXPECT_EQ(plan_rendezvous({}, open_mpi, {}).host, "192.0.2.1");
}

TEST(Rendezvous, HostsAreCutToTheNodeAndRankCountsAskedFor) {
  const std::vector<Host> hosts = parse_host_list("a:4,b:2,c:1");
  EXPECT_EQ(plan_rendezvous({.nproc_per_node = "2", .nnodes = "1:2"}, {}, hosts).hosts,
            parse_host_list("a:2,b:2"));
  EXPECT_THAT(test::refusal([&] { plan_rendezvous({.nproc_per_node = "2"}, {}, hosts); }),
              testing::HasSubstr("c has 1 slot"));
  EXPECT_THAT(test::refusal([&] { plan_rendezvous({.nnodes = "4"}, {}, hosts); }),
              testing::HasSubstr("there are 3 hosts"));
}

}  // namespace
}  // namespace dtrain::launch
