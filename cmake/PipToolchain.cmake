# For `pip install`. The launcher needs a recent compiler and Boost, which few systems have, so they
# are borrowed from conda-forge for the length of the build. What is built needs only glibc either
# way: 2.28, as RHEL 8 has, or else that of this system.
if(DEFINED ENV{CMAKE_PREFIX_PATH})
  message(STATUS "Using this system's compiler (GCC 13 or later), Boost, yaml-cpp, zlib, OpenSSL, CLI11 and "
                 "nlohmann_json, since CMAKE_PREFIX_PATH is set.")
  return()
endif()

set(tools ${CMAKE_BINARY_DIR}/tools)
cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
string(REPLACE x86_64 64 processor ${processor})
if(NOT EXISTS ${tools}/bin/c++)
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/../scripts/lib/create_environment.py ${tools}
            cxx-compiler sysroot_linux-${processor}=2.28 "libboost-devel>=1.88" "yaml-cpp-static>=0.8" cli11
            nlohmann_json zlib libopenssl-static)
endif()
set(CMAKE_CXX_COMPILER ${tools}/bin/c++)
list(PREPEND CMAKE_PREFIX_PATH ${tools})
