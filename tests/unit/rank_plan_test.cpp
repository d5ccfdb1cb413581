#include "launcher/plan/rank_plan.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Job job_of(Job::Kind kind, int ranks) {
  return {.request = {.target = {"train.py", "--gpu=${local_rank}"}},
          .machine = {.cores = 8},
          .paths = {.run_dir = "/run", .logs = "/run/logs"},
          .ranks = ranks,
          .kind = kind,
          .runner = "/bin/runner"};
}

std::string threads_of(const Job& job) {
  return value_of(plan_rank(job, {}, {}, 0).variables, "OMP_NUM_THREADS");
}

TEST(RankPlan, TheWorkerReadsBackWhatTheLauncherWrites) {
  const Placement placement{
      .attempt = 2, .node_rank = 1, .node_count = 2, .first_rank = 3, .world_size = 5};
  const RankPlan plan = plan_rank(job_of(Job::Kind::kPython, 2), placement, {"head", 1234}, 1);
  EXPECT_EQ(RankEnvironment::from(plan.variables), (RankEnvironment{.rank = 4,
                                                                    .world_size = 5,
                                                                    .local_rank = 1,
                                                                    .local_world_size = 2,
                                                                    .node_rank = 1,
                                                                    .node_count = 2,
                                                                    .attempt = 2,
                                                                    .master_addr = "head",
                                                                    .master_port = 1234,
                                                                    .launcher_hosts_store = true}));
  EXPECT_THAT(plan.command, ElementsAre("/bin/runner", "-u", "train.py", "--gpu=1"));
}

TEST(RankPlan, OurWorkerSharesTheCoresAndOthersGetTorchrunsDefault) {
  EXPECT_EQ(threads_of(job_of(Job::Kind::kWorker, 1)), "8");
  EXPECT_EQ(threads_of(job_of(Job::Kind::kWorker, 3)), "2");
  EXPECT_EQ(threads_of(job_of(Job::Kind::kWorker, 16)), "1");
  EXPECT_EQ(threads_of(job_of(Job::Kind::kPython, 2)), "1");
  EXPECT_EQ(threads_of(job_of(Job::Kind::kPython, 1)), "");
}

TEST(RankPlan, TheUsersVariablesBeatDefaultsButNotTheContract) {
  Job job = job_of(Job::Kind::kWorker, 2);
  job.machine.environment = {{"OMP_NUM_THREADS", "3"}};
  EXPECT_EQ(threads_of(job), "");
  job.request.options.env = {{"OMP_NUM_THREADS", "5"}, {"RANK", "9"}};
  EXPECT_EQ(threads_of(job), "5");
  EXPECT_EQ(plan_rank(job, {}, {}, 0).variables.at("RANK"), "0");
}

TEST(RankPlan, InASlurmJobItsVariablesDescribeTheRank) {
  Job job = job_of(Job::Kind::kPython, 4);
  const Placement placement{.node_rank = 2, .node_count = 3, .first_rank = 8, .world_size = 12};
  EXPECT_FALSE(plan_rank(job, placement, {}, 1).variables.contains("SLURM_PROCID"));
  job.machine.environment = {{"SLURM_JOB_ID", "7"}, {"SLURM_NTASKS_PER_NODE", "1"}};
  EXPECT_THAT(plan_rank(job, placement, {}, 1).variables,
              testing::IsSupersetOf(Environment{{"SLURM_PROCID", "9"},
                                                {"SLURM_LOCALID", "1"},
                                                {"SLURM_NODEID", "2"},
                                                {"SLURM_NTASKS", "12"},
                                                {"SLURM_NTASKS_PER_NODE", "4"},
                                                {"SLURM_NNODES", "3"}}));
}

TEST(RankPlan, NcclChoosesItsInterfaceUnlessTheUserChoseThisNodesAddress) {
  Job job = job_of(Job::Kind::kPython, 2);
  job.request.rendezvous.nodes = {2, 2};
  const auto interface = [&] {
    return value_of(plan_rank(job, {}, {.interface = "eth1"}, 0).variables, "NCCL_SOCKET_IFNAME");
  };
  job.request.options.master_addr = "192.0.2.1";
  EXPECT_EQ(interface(), "");
  job.request.options.local_addr = "192.0.2.2";
  EXPECT_EQ(interface(), "=eth1");
  job.machine.environment = {{"NCCL_SOCKET_IFNAME", "ib"}};
  EXPECT_EQ(interface(), "");
}

TEST(RankEnvironment, HalfAContractIsRefused) {
  EXPECT_EQ(RankEnvironment::from({}), RankEnvironment{});
  EXPECT_THAT(test::refusal([] { RankEnvironment::from({{"RANK", "0"}}); }),
              HasSubstr("WORLD_SIZE is not set"));
  EXPECT_THAT(test::refusal([] { RankEnvironment::from({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }),
              HasSubstr("RANK must be an integer from 0 to 1"));
}

}  // namespace
}  // namespace dtrain::launch
