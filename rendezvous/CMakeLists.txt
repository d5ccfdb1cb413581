# Asio's implementation, compiled once instead of in every file that uses it.
dtrain_library(dtrain_asio asio.cpp)
target_compile_definitions(dtrain_asio PUBLIC BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(dtrain_asio PUBLIC $<BUILD_INTERFACE:Boost::headers> Threads::Threads)

# What a launcher and its ranks agree on. The worker links only this part.
dtrain_library(dtrain_contract
  descriptor_passing.cpp error_file.cpp fork_server.cpp progress.cpp rank_environment.cpp)
target_include_directories(dtrain_contract PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dtrain_contract PUBLIC dtrain_common $<BUILD_INTERFACE:Boost::headers>)

dtrain_library(dtrain_store store_protocol.cpp store_server.cpp store_state.cpp)
target_include_directories(dtrain_store PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dtrain_store PUBLIC dtrain_asio dtrain_common)
