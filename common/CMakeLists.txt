dtrain_library(dtrain_common
  dtrain/config/conflicts.cpp
  dtrain/config/document.cpp
  dtrain/config/field.cpp
  dtrain/config/inferred.cpp
  dtrain/config/json_fragments.cpp
  dtrain/config/launch_schema.cpp
  dtrain/config/launch_syntax.cpp
  dtrain/config/load.cpp
  dtrain/config/reference.cpp
  dtrain/config/resume.cpp
  dtrain/config/scalar.cpp
  dtrain/config/schema.cpp
  dtrain/config/variables.cpp
  dtrain/cpus.cpp
  dtrain/encoding.cpp
  dtrain/files.cpp
  dtrain/heartbeat.cpp
  dtrain/formats/array.cpp
  dtrain/formats/safetensors_header.cpp
  dtrain/formats/tensorboard.cpp
  dtrain/json.cpp
  dtrain/log/logger.cpp
  dtrain/log/metrics_file.cpp
  dtrain/log/metrics_log.cpp
  dtrain/random_id.cpp
  dtrain/run_directory.cpp
  dtrain/signals.cpp
  dtrain/terminal.cpp
  dtrain/text.cpp)
target_include_directories(dtrain_common PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(dtrain_common
  PUBLIC $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PRIVATE $<BUILD_INTERFACE:Boost::headers> yaml-cpp::yaml-cpp)
dtrain_optimise_for_size(dtrain_common dtrain/text.cpp)
dtrain_compile_by_folder(dtrain_common)
