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
