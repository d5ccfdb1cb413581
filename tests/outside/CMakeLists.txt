# A user's project, for scripts/check-install. With DTRAIN_GIT it fetches dtrain, else it finds it.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

if(DTRAIN_GIT)
  include(FetchContent)
  FetchContent_Declare(dtrain GIT_REPOSITORY ${DTRAIN_GIT} GIT_TAG ${DTRAIN_TAG})
  FetchContent_MakeAvailable(dtrain)
else()
  find_package(dtrain REQUIRED)
endif()

add_executable(train distributed.cpp)
target_link_libraries(train PRIVATE dtrain::parallel)
