# Asio's implementation, compiled once instead of in every file that uses it.
dtrain_library(dtrain_asio asio.cpp)
target_compile_definitions(dtrain_asio PUBLIC BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(dtrain_asio PUBLIC $<BUILD_INTERFACE:Boost::headers> Threads::Threads)

dtrain_library(dtrain_store horovod_store.cpp pmi.cpp store_protocol.cpp store_server.cpp store_state.cpp)
target_include_directories(dtrain_store PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dtrain_store PUBLIC dtrain_asio dtrain_runtime)
# Few jobs run these, and all of them load the launcher's code.
set_source_files_properties(horovod_store.cpp pmi.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
