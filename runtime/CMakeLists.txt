# All that a rank and its launcher share. It needs neither LibTorch nor an event loop.
dtrain_library(dtrain_runtime
  descriptor_passing.cpp
  error_file.cpp
  fork_server.cpp
  progress.cpp
  rank_environment.cpp)
target_include_directories(dtrain_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dtrain_runtime PUBLIC dtrain_common $<BUILD_INTERFACE:Boost::headers>)
