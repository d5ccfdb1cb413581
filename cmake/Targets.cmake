# The compiler settings that all of dtrain's own targets share.
function(dtrain_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers
    -ffunction-sections -fdata-sections
    $<$<BOOL:${DTRAIN_WARNINGS_AS_ERRORS}>:-Werror>)
endfunction()

function(dtrain_library target)
  add_library(${target} STATIC ${ARGN})
  dtrain_compile_options(${target})
endfunction()

function(dtrain_executable target)
  add_executable(${target} ${ARGN})
  dtrain_compile_options(${target})
endfunction()

# Most of the time to compile or lint a file goes to its headers, so a folder's files are joined.
# CMake leaves out those that have flags of their own.
function(dtrain_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "[.]cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Most of the launcher's memory is its own code, and little of that runs often. The files in ARGN do.
function(dtrain_optimise_for_size target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Os>)
  if(ARGN)
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2> SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()
