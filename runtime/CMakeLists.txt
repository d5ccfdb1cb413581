# All that a rank and its launcher share. It needs neither LibTorch nor an event loop.
dtrain_library(dtrain_runtime
  channel.cpp
  checkpoint/checksum.cpp
  checkpoint/folder.cpp
  checkpoint/lock.cpp
  checkpoint/manifest.cpp
  checkpoint/rank_file.cpp
  checkpoint/reader.cpp
  checkpoint/region.cpp
  checkpoint/save.cpp
  checkpoint/server.cpp
  connection.cpp
  copy/peer.cpp
  copy/recovery.cpp
  copy/replicator.cpp
  copy/shelf.cpp
  descriptor_passing.cpp
  digest.cpp
  error_file.cpp
  fork_server.cpp
  listener.cpp
  liveness.cpp
  progress.cpp
  rank_environment.cpp
  session/check_in.cpp
  session/claim.cpp
  session/ownership.cpp
  session/ranks.cpp
  session/saver.cpp
  session/session.cpp
  session/stop_signals.cpp
  snapshot/client.cpp
  snapshot/fingerprint.cpp
  snapshot/finite.cpp
  snapshot/in_process.cpp
  snapshot/share.cpp
  snapshot/slot_table.cpp
  snapshot/storage.cpp
  snapshot/store.cpp
  tree.cpp)
target_include_directories(dtrain_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dtrain_runtime PUBLIC dtrain_common $<BUILD_INTERFACE:Boost::headers> Threads::Threads PRIVATE ZLIB::ZLIB)
dtrain_optimise_for_size(dtrain_runtime)
set_property(SOURCE snapshot/fingerprint.cpp snapshot/finite.cpp APPEND PROPERTY COMPILE_OPTIONS -O3)  # vectorises their loops
dtrain_compile_by_folder(dtrain_runtime)
