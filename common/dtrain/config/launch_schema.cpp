#include <algorithm>

#include "dtrain/config/launch_syntax.h"
#include "dtrain/config/scalar.h"
#include "dtrain/config/schema.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

constexpr NumberRange kSeconds{.below = 1e7};
constexpr NumberRange kPositiveSeconds{.min = 0.001, .below = 1e7};

Binding rank_count(std::string& target) {
  const std::string type = strf("a count from 1 to {}, auto, cpu, gpu or tpu", kMaxRanksPerNode);
  Binding binding = text(target, type, [type](const std::string& value) {
    const std::string word = to_lower(value);
    if (word.empty() || word == "auto" || word == "cpu" || word == "gpu" || word == "tpu") return;
    const auto count = parse_integer(value);
    if (!count || *count < 1 || *count > kMaxRanksPerNode) reject(type, value);
  });
  binding.current = [&target] { return target.empty() ? Node{} : Node::scalar(target); };
  return binding;
}

/// Text that is either empty or accepted by `parse`.
template <class Parse>
Binding parsed_by(std::string& target, Parse parse) {
  return text(target, "text", [parse](const std::string& value) {
    if (!value.empty()) parse(value);
  });
}

/// A torchrun option of which we can honour only some values.
Binding limited_to(std::string& target, const std::vector<std::string>& honoured,
                   const std::string& why) {
  return text(target, join(honoured, " or "), [=](const std::string& value) {
    if (std::ranges::find(honoured, value) != honoured.end()) return;
    throw InputError(
        strf("cannot be {}: {}; use {}", in_quotes(value), why, join(honoured, " or ")));
  });
}

Binding rank_or_none(std::optional<std::int64_t>& target) {
  Binding binding = integer(target, {});
  binding.assign = [assign = binding.assign](const Node& node, const fs::path& base) {
    assign(to_lower(node.text) == "none" ? Node{} : node, base);
  };
  return binding;
}

Binding tracker(std::string& target) {
  std::vector<std::string> names{kTrackerNames.begin(), kTrackerNames.end()};
  names.emplace_back("none");
  return choice(
      names,
      [&target](std::size_t index) {
        target = index < kTrackerNames.size() ? kTrackerNames[index] : "";
      },
      [&target] {
        return static_cast<std::size_t>(std::ranges::find(kTrackerNames, target) -
                                        kTrackerNames.begin());
      });
}

/// A number, `auto`, or `auto:` and a number.
Binding hang_timeout(LaunchOptions& options) {
  const Binding seconds = number(options.hang_timeout, kPositiveSeconds);
  const std::string type = "a number of seconds, auto, auto:SECONDS or null";
  const auto assign = [&options, seconds, type](const Node& node, const fs::path& base) {
    const std::string word = to_lower(trim(node.text));
    options.learns_hang_timeout = word == "auto" || word.starts_with("auto:");
    try {
      if (!options.learns_hang_timeout) return seconds.assign(node, base);
      seconds.assign(word == "auto" ? Node{} : Node::scalar(word.substr(5)), base);
    } catch (const InputError&) {
      if (node.kind != Node::Kind::kScalar) throw;
      reject("a number of seconds from 0.001 up, auto or auto:SECONDS", node.text);
    }
  };
  const auto current = [&options, seconds] {
    if (!options.learns_hang_timeout) return seconds.current();
    return Node::string(options.hang_timeout ? "auto:" + seconds.current().text : "auto");
  };
  const auto schema = [seconds] {
    return strf(R"({{"anyOf": [{}, {{"type": "string", "pattern": "^[Aa][Uu][Tt][Oo](:.+)?$"}}]}})",
                seconds.json_schema());
  };
  return {type, Binding::Shape::kScalar, assign, current, schema};
}

void check_local_rank(const std::string& value) {
  if (to_integer(trim(value)).value_or(-1) < 0) reject("local ranks such as 0,2", value);
}

class Table {
 public:
  void group(std::string title) { group_ = std::move(title); }

  void add(const std::string& name, std::string placeholder, Binding binding, std::string help,
           char letter = '\0') {
    fields_.push_back({"launch." + name,
                       std::move(binding),
                       std::move(help),
                       {group_, std::move(placeholder), letter}});
  }

  std::vector<Field> take() { return std::move(fields_); }

 private:
  std::string group_;
  std::vector<Field> fields_;
};

void add_job_options(Table& table, LaunchOptions& o) {
  table.group("The job");
  table.add("nproc_per_node", "N|auto|cpu|gpu|tpu", rank_count(o.nproc_per_node),
            "Ranks on each node; auto is one per GPU or TPU chip, or else one per core. By default "
            "the host's slots, or 1.");
  table.add("world_size", "N", integer(o.world_size, {.min = 1}),
            "Ranks in all, in place of --nproc-per-node; hosts are filled in order. Also -np.");
  table.add("framework", "auto|torch|horovod|mpi|jax|xla",
            choice(o.framework, {kFrameworkNames.begin(), kFrameworkNames.end()}),
            "The runtime by which the ranks find each other; auto goes by a Python program's "
            "imports.");
  table.add(
      "start_method", "spawn|fork", choice(o.start_method, {"auto", "spawn", "fork", "forkserver"}),
      "fork starts every rank from one warm process; auto does so for the built-in worker only.");
  table.add("preload", "MODULE,...", words(o.preload),
            "Python modules to import before forking or, with spawn, in the standby.");
  table.add("env", "NAME[=VALUE]", variables(o.env), "Extra variables for every rank.");
  table.add("run_dir", "DIR", path(o.run_dir),
            "Where the run's files go; by default runs/<name>-<time>, or a temporary folder "
            "without a config.");
  table.add("resume", "", boolean(o.resume),
            "Continue the run in --run-dir, or in the directory that follows this flag.");
  table.add("fork_from", "RUN[@STEP]", text(o.fork_from),
            "Begin a new run at that run's checkpoint, with its metrics so far.");
  table.add("mirror", "URL", text(o.mirror),
            "Keep the run in this object store too; with --resume, go on from there.");
  table.add("track", "mlflow|clearml|wandb", tracker(o.track),
            "Send the config, metrics, restarts and verdict to this tracker.");
  table.add("track_weights", "", boolean(o.track_weights),
            "Upload the final weights to that tracker too.");
  table.add("detach", "", boolean(o.detach),
            "Go on in the background once the ranks have started, and print the run directory.");
  table.add("dry_run", "", boolean(o.dry_run),
            "Print each rank's command and environment, and start nothing.");

  table.group("");
  table.add("command", "", texts(o.command),
            "A program and its arguments, to run in place of the built-in worker.");
  table.add("working_dir", "", path(o.working_dir),
            "The directory in which the ranks run; by default that of the launcher.");

  table.group("The program");
  table.add("module", "", boolean(o.module), "The target is a Python module, as in python -m.",
            'm');
  table.add("no_python", "", boolean(o.no_python), "The target is a program; run it directly.");
  table.add("run_path", "", boolean(o.run_path),
            "The target is a Python script, even with --no-python.");
  table.add("local_rank", "", boolean(o.local_rank),
            "Pass it --local-rank=N, as torch.distributed.launch does.");
  table.add("use_env", "", boolean(o.use_env),
            "Do not pass it --local-rank=N, which is the default.");
  table.add("role", "NAME", text(o.role), "The ranks' ROLE_NAME.");
  table.add("virtual_local_rank", "", boolean(o.virtual_local_rank),
            "Give each rank LOCAL_RANK=0 and one visible GPU.");
  table.add("numa_binding", "MODE",
            choice(o.numa_binding, {"none", "node", "socket", "exclusive", "core-complex"}),
            "Bind each rank to cores near its device: node, socket, exclusive or core-complex.");
  table.add("attach", "", boolean(o.attach),
            "Give exact resume to each Transformers or Lightning trainer that the program makes.");
  table.add("accelerate_config", "FILE", path(o.accelerate_config),
            "With --attach, Accelerate's config file; by default the one that it has saved.");
  table.add("no_probe", "", boolean(o.no_probe),
            "Put nothing into Python ranks, which otherwise report their errors, steps and "
            "collectives.");
  table.add("tune", "", boolean(o.tune),
            "Rarely useful: give a script or program its own share of the cores, and an allocator "
            "that keeps freed memory.");
  table.add("no_pinning", "", boolean(o.no_pinning),
            "Do not hold the built-in worker's ranks, or tuned ones, to their own cores.");
}

void add_failure_options(Table& table, LaunchOptions& o) {
  table.group("Failures");
  table.add("max_restarts", "N", integer(o.max_restarts, {}),
            "How often all ranks are started again after a failure.");
  table.add("max_backoff", "SECONDS", number(o.max_backoff, kSeconds),
            "The longest pause before a restart, once attempts keep dying young.");
  table.add("no_standby", "", boolean(o.no_standby),
            "Keep no second Python per rank, with its imports done, for the next restart.");
  table.add("no_snapshots", "", boolean(o.no_snapshots),
            "Take no memory for snapshots. Each checkpoint is written while the training waits, "
            "and a restart goes back to the last one.");
  table.add("no_copies", "", boolean(o.no_copies),
            "Keep no copy of each node's snapshots and checkpoints on another node.");
  table.add("checks", "warn|fail|off", choice(o.checks, {"warn", "fail", "off"}),
            "What to do when a Python job makes a mistake that raises nothing.");
  table.add("hang_timeout", "SECONDS|auto", hang_timeout(o),
            "Fail the attempt when no rank makes progress for this long; auto learns how long from "
            "the job's own pauses, and auto:SECONDS sets the least that it may learn.");
  table.add("progress_from", "auto|output|steps|heartbeat",
            choice(o.progress_from, {"auto", "output", "steps", "heartbeat"}),
            "What counts as progress; steps include collectives.");
  table.add("on_event", "COMMAND", text(o.on_event),
            "Give each failure, finding, stall and ending to this command, as JSON on its input.");
  table.add("health_check", "COMMAND", text(o.health_check),
            "Run this on each node before each attempt; a node on which it fails is left out.");
  table.add("hook_timeout", "SECONDS", number(o.hook_timeout, kSeconds),
            "How long either of those two commands may take.");
  table.add("shutdown_timeout", "SECONDS", number(o.shutdown_timeout, kSeconds),
            "Time between asking processes to stop and killing them.");
  table.add("signals_to_handle", "SIGNAL,...", words(o.signals_to_handle, parse_signal),
            "Signals that are passed to the ranks and end the job.");
  table.add("monitor_interval", "SECONDS", number(o.monitor_interval, kSeconds),
            "For torchrun's sake; a failure is always noticed at once.");
}

void add_output_options(Table& table, LaunchOptions& o) {
  table.group("Input and output");
  table.add("stdin_rank", "RANK|none", rank_or_none(o.stdin_rank),
            "The one rank that reads standard input.");
  table.add("log_dir", "DIR", path(o.log_dir),
            "Put the ranks' logs here, in torchrun's layout; /dev/null keeps none.");
  table.add("redirects", "STREAMS", parsed_by(o.redirects, parse_stream_choice),
            "Streams that go only to the logs: 1 stdout, 2 stderr, 3 both, or by local rank as in "
            "0:1,1:3.",
            'r');
  table.add("tee", "STREAMS", parsed_by(o.tee, parse_stream_choice),
            "Streams whose lines are labelled by rank even in a pipe.", 't');
  table.add("log_line_prefix_template", "TEXT", text(o.log_line_prefix_template),
            "The label, with ${role_name}, ${local_rank}, ${rank} and ${hostname}.");
  table.add("local_ranks_filter", "RANK,...", words(o.local_ranks_filter, check_local_rank),
            "Show only these local ranks on the console.");
  table.add("duplicate_stdout_filters", "TEXT,...", words(o.duplicate_stdout_filters),
            "Copy lines that contain any of these to filtered_stdout.log.");
  table.add("duplicate_stderr_filters", "TEXT,...", words(o.duplicate_stderr_filters),
            "Likewise to filtered_stderr.log.");
  table.add("logs_specs", "default",
            limited_to(o.logs_specs, {"default"}, "dtrain loads no Python plug-ins"),
            "For torchrun's sake.");
  table.add("event_log_handler", "null",
            limited_to(o.event_log_handler, {"null"}, "dtrain writes its events to events.jsonl"),
            "For torchrun's sake.");
}

void add_host_options(Table& table, LaunchOptions& o) {
  table.group("Several nodes, started from here");
  table.add("hostfile", "FILE", path(o.hostfile),
            "Run on these hosts, through ssh; a line is 'host slots=N' or 'host:N'.");
  table.add("hosts", "HOST:N,...", text(o.hosts), "The same without a file; n[01-04] is a range.",
            'H');
  table.add("include", "HOST[:SLOT,...]@...", text(o.include), "Use only these hosts and slots.");
  table.add("exclude", "HOST[:SLOT,...]@...", text(o.exclude), "Use all but these.");
  table.add("ssh_command", "COMMAND", parsed_by(o.ssh_command, split_shell_words),
            "In place of ssh; it gets the host and a command.");
  table.add("remote_dtrain", "PATH", text(o.remote_dtrain),
            "Where dtrain is on the hosts; by default where it is here.");
}

void add_node_options(Table& table, LaunchOptions& o) {
  table.group("Several nodes, a launcher on each");
  table.add("nnodes", "N|MIN:MAX", parsed_by(o.nnodes, parse_node_range),
            "How many nodes the job has; with a range it grows and shrinks.");
  table.add("node_rank", "N", integer(o.node_rank, {}),
            "This node's place among them; node 0 is the coordinator.");
  table.add("standalone", "", boolean(o.standalone),
            "One node with its store on a free loopback port, whatever the other options say.");
  table.add("master_addr", "ADDRESS", parsed_by(o.master_addr, parse_endpoint),
            "The coordinator's address; by default 127.0.0.1.");
  table.add("master_port", "PORT", integer(o.master_port, {.max = 65535}),
            "Its port; by default 29500, or a free one where no other launcher needs it.");
  table.add("rdzv_backend", "static|c10d|etcd",
            limited_to(o.rdzv_backend, {"static", "c10d", "etcd", "etcd-v2"},
                       "dtrain loads no Python plug-ins"),
            "With c10d, node ranks are dealt out and an endpoint's port defaults to 29400; with "
            "etcd, the nodes also elect their coordinator.");
  table.add("rdzv_endpoint", "HOST[:PORT]", parsed_by(o.rdzv_endpoint, parse_endpoints),
            "In place of --master-addr and --master-port; or etcd's addresses, with commas.");
  table.add("rdzv_id", "ID", text(o.rdzv_id), "Names the job; nodes with another id are refused.");
  table.add("rdzv_conf", "KEY=VALUE,...", parsed_by(o.rdzv_conf, parse_rendezvous_tuning),
            "join_timeout, last_call_timeout and is_host; for etcd also ttl, etcd_prefix, "
            "protocol, ca_cert, ssl_cert and ssl_cert_key.");
  table.add("local_addr", "ADDRESS", text(o.local_addr),
            "This node's own address, where the route would choose another.");
  table.add("secret_file", "FILE", path(o.secret_file),
            "Holds the secret that the nodes prove to each other; or set DTRAIN_SECRET. Without "
            "either it is ~/.config/dtrain/secret, which is made on first use.");
  table.add("no_secret", "", boolean(o.no_secret),
            "For a trusted network: any node may join, and there are no copies or takeovers.");
  table.add("heartbeat_timeout", "SECONDS", number(o.heartbeat_timeout, kPositiveSeconds),
            "A node that is silent for this long is given up.");
}

}  // namespace

std::vector<Field> launch_fields(LaunchOptions& options) {
  Table table;
  add_job_options(table, options);
  add_failure_options(table, options);
  add_output_options(table, options);
  add_host_options(table, options);
  add_node_options(table, options);
  return table.take();
}

}  // namespace dtrain::config
