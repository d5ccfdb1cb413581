#include "launcher/cli/foreign_flags.h"

#include <algorithm>
#include <array>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

struct Translation {
  /// With a space before and after each.
  std::string_view theirs;
  std::string_view ours;
};

constexpr auto kSpellings = std::to_array<Translation>(
    {{" -np -n --num-proc --num_processes --num-processes ", "--world-size"},
     {" --config_file --config-file ", "--accelerate-config"},
     {" -hostfile ", "--hostfile"}});

constexpr auto kReplacements = std::to_array<Translation>({
    {" --mixed_precision --mixed-precision ", "--env ACCELERATE_MIXED_PRECISION=MODE"},
    {" --num_machines --num-machines ", "--nnodes N"},
    {" --machine_rank --machine-rank ", "--node-rank N"},
    {" --main_process_ip --main-process-ip ", "--master-addr ADDRESS"},
    {" --main_process_port --main-process-port ", "--master-port PORT"},
    {" --multi_gpu --multi-gpu ", "--nproc-per-node gpu"},
    {" --use_fsdp --use_deepspeed ", "--attach and --accelerate-config FILE"},
    {" --gloo ", "--env HOROVOD_CONTROLLER=gloo"},
    {" --mpi ", "--env HOROVOD_CONTROLLER=mpi"},
    {" -x ", "--env NAME[=VALUE]"},
    {" -p --ssh-port ", "--ssh-command 'ssh -p PORT'"},
    {" -i --ssh-identity-file ", "--ssh-command 'ssh -i FILE'"},
    {" --start-timeout ", "--rdzv-conf join_timeout=SECONDS"},
    {" --output-filename ", "--log-dir DIR"},
    {" --network-interface --network-interfaces ", "--env HOROVOD_GLOO_IFACE=NAME"},
    {" --fusion-threshold-mb ", "--env HOROVOD_FUSION_THRESHOLD=BYTES"},
    {" --cycle-time-ms ", "--env HOROVOD_CYCLE_TIME=MILLISECONDS"},
    {" --cache-capacity ", "--env HOROVOD_CACHE_CAPACITY=N"},
    {" --hierarchical-allreduce ", "--env HOROVOD_HIERARCHICAL_ALLREDUCE=1"},
    {" --hierarchical-allgather ", "--env HOROVOD_HIERARCHICAL_ALLGATHER=1"},
    {" --autotune ", "--env HOROVOD_AUTOTUNE=1"},
    {" --timeline-filename ", "--env HOROVOD_TIMELINE=FILE"},
    {" --no-stall-check ", "--env HOROVOD_STALL_CHECK_DISABLE=1"},
    {" --gloo-timeout-seconds ", "--env HOROVOD_GLOO_TIMEOUT_SECONDS=SECONDS"},
    {" --log-level ", "--env HOROVOD_LOG_LEVEL=LEVEL"},
    {" --min-np --max-np --min-num-proc --max-num-proc --host-discovery-script ",
     "--max-restarts or --nnodes MIN:MAX, since elastic Horovod is not served"},
});

}  // namespace

std::string translate_foreign_flag(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  const auto is_it = [&](const Translation& one) { return contains(one.theirs, ' ' + name + ' '); };
  if (const auto* const found = std::ranges::find_if(kReplacements, is_it);
      found != kReplacements.end())
    throw InputError(strf("{} is another launcher's option; give {}", name, found->ours));
  const auto* const found = std::ranges::find_if(kSpellings, is_it);
  return found == kSpellings.end() ? word : std::string(found->ours) + word.substr(name.size());
}

}  // namespace dtrain::launch
