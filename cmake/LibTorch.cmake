# Defines dtrain::libtorch, whose headers count as system headers.
find_package(Torch CONFIG REQUIRED)

add_library(dtrain::libtorch INTERFACE IMPORTED)
target_link_libraries(dtrain::libtorch INTERFACE ${TORCH_LIBRARIES})
target_include_directories(dtrain::libtorch INTERFACE ${TORCH_INCLUDE_DIRS})
