# What decides without I/O: plans, the core of each role, blame, and the merging of output lines.
dtrain_library(dtrain_policy
  agent/agent_core.cpp
  cli/arguments.cpp
  cli/foreign_flags.cpp
  job/throughput.cpp
  network/protocol.cpp
  observe/chart.cpp
  observe/curve.cpp
  observe/listing.cpp
  observe/report.cpp
  observe/secrets.cpp
  observe/settings.cpp
  observe/stack_groups.cpp
  observe/status.cpp
  output/canvas.cpp
  output/line_merger.cpp
  plan/frameworks.cpp
  plan/hostlist.cpp
  plan/hosts.cpp
  plan/job.cpp
  plan/rendezvous.cpp
  plan/numa.cpp
  plan/python_source.cpp
  plan/rank_plan.cpp
  plan/scheduler.cpp
  plan/tracking.cpp
  process/keeper_core.cpp
  role/election.cpp
  role/member.cpp
  role/office.cpp
  role/role.cpp
  supervisor/attempt.cpp
  supervisor/blame.cpp
  supervisor/checks.cpp
  supervisor/collectives.cpp
  supervisor/commits.cpp
  supervisor/copies.cpp
  supervisor/diagnosis.cpp
  supervisor/ledger.cpp
  supervisor/membership.cpp
  supervisor/recovery_plan.cpp
  supervisor/roster.cpp
  supervisor/stacks.cpp
  supervisor/straggler.cpp
  supervisor/supervisor.cpp
  supervisor/tracebacks.cpp
  supervisor/verdict.cpp
  supervisor/watchdog.cpp)
target_link_libraries(dtrain_policy PUBLIC dtrain_runtime)

find_package(Python 3.9 COMPONENTS Interpreter QUIET)
file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python python/*.py)
set(python_archive ${CMAKE_CURRENT_BINARY_DIR}/python_archive.inc)
list(JOIN python_files "," joined)
list(TRANSFORM python_files PREPEND python/)
add_custom_command(OUTPUT ${python_archive} VERBATIM
  DEPENDS ${python_files} ${PROJECT_SOURCE_DIR}/cmake/EmbedArchive.cmake
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/python
  COMMAND ${CMAKE_COMMAND} -DFILES=${joined} -DPYTHON=$<$<BOOL:${Python_FOUND}>:${Python_EXECUTABLE}> -DOUTPUT=${python_archive}
          -P ${PROJECT_SOURCE_DIR}/cmake/EmbedArchive.cmake)

set(OPENSSL_USE_STATIC_LIBS ON)  # so that the launcher needs only glibc
find_package(OpenSSL 3 REQUIRED)

# The drivers around it, which own sockets, timers, signals and processes.
dtrain_library(dtrain_launcher
  agent/activity.cpp
  agent/agent.cpp
  agent/channel_server.cpp
  agent/gpu_monitor.cpp
  agent/inspector.cpp
  agent/keyboard.cpp
  agent/lease_feed.cpp
  agent/local_rank.cpp
  agent/oom_watch.cpp
  agent/planner.cpp
  agent/probes.cpp
  agent/standbys.cpp
  etcd/client.cpp
  etcd/election_thread.cpp
  http/client.cpp
  http/health_server.cpp
  job/control_server.cpp
  job/coordinator.cpp
  job/coordinator_options.cpp
  job/event_hook.cpp
  job/fork.cpp
  job/frontend.cpp
  job/health_check.cpp
  job/launcher.cpp
  job/member.cpp
  job/run_claim.cpp
  job/run_job.cpp
  job/run_record.cpp
  job/tracker_process.cpp
  mirror/carrier.cpp
  mirror/mirror_process.cpp
  mirror/source.cpp
  network/agent_links.cpp
  network/dialer.cpp
  network/link.cpp
  network/network_thread.cpp
  network/remote_nodes.cpp
  observe/control.cpp
  observe/saves.cpp
  output/console.cpp
  output/filtered_log.cpp
  output/log_file.cpp
  output/rank_output.cpp
  output/rank_stream.cpp
  output/sink.cpp
  plan/gpus.cpp
  plan/machine.cpp
  plan/nvml.cpp
  plan/own_code.cpp
  plan/programs.cpp
  plan/resolve.cpp
  plan/secret.cpp
  plan/topology.cpp
  plan/tpus.cpp
  process/message_socket.cpp
  process/keeper.cpp
  process/keeper_process.cpp
  process/process_tree.cpp
  process/python_support.cpp
  process/shell_command.cpp
  process/side_process.cpp
  process/spawn.cpp
  process/write_watch.cpp
  remote/agent_spec.cpp
  remote/host_starter.cpp
  ${python_archive})
target_include_directories(dtrain_launcher PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(dtrain_launcher PUBLIC dtrain_policy dtrain_store ${CMAKE_DL_LIBS} PRIVATE OpenSSL::SSL)
set_source_files_properties(process/spawn.cpp PROPERTIES COMPILE_DEFINITIONS "BOOST_PROCESS_USE_STD_FS;BOOST_POSIX_HAS_VFORK=1")
target_precompile_headers(dtrain_launcher PRIVATE precompiled.h)

dtrain_executable(dtrain
  cli/checkpoint_commands.cpp
  cli/doctor_command.cpp
  cli/launch_command.cpp
  cli/list_command.cpp
  cli/live_commands.cpp
  cli/logs_command.cpp
  cli/main.cpp
  cli/model_commands.cpp
  cli/parser.cpp
  cli/reference_commands.cpp
  cli/replay_command.cpp
  cli/report_command.cpp
  cli/resume.cpp
  cli/run_commands.cpp
  cli/store_command.cpp
  cli/track_command.cpp
  cli/verify_command.cpp
  doctor/checks.cpp
  job/detach.cpp
  observe/find_runs.cpp
  observe/history.cpp
  observe/log_index.cpp
  observe/log_printer.cpp
  observe/log_reader.cpp
  track/run_description.cpp
  track/sender.cpp
  track/weights.cpp)
target_link_libraries(dtrain PRIVATE dtrain_launcher CLI11::CLI11)
target_compile_definitions(dtrain PRIVATE DTRAIN_VERSION="${PROJECT_VERSION}")
# Loading shared libraries would be most of the launcher's start-up time and memory.
target_link_options(dtrain PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections,--strip-debug,--as-needed)

dtrain_optimise_for_size(dtrain_policy output/canvas.cpp output/line_merger.cpp plan/python_source.cpp)
dtrain_optimise_for_size(dtrain_launcher output/console.cpp output/rank_output.cpp output/rank_stream.cpp output/sink.cpp)
dtrain_optimise_for_size(dtrain)

foreach(target IN ITEMS dtrain_policy dtrain_launcher dtrain)
  dtrain_compile_by_folder(${target})
endforeach()
