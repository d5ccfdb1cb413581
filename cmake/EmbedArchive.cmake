# cmake -DFILES=a.py,b.py -DPYTHON=python3 -DOUTPUT=x.inc -P EmbedArchive.cmake
# Zips FILES from the working directory, and writes the bytes as the elements of a C++ array.
string(REPLACE "," ";" files "${FILES}")
set(folder ${OUTPUT}.files)
file(REMOVE_RECURSE ${folder})
foreach(file IN LISTS files)
  configure_file(${file} ${folder}/${file} COPYONLY)
endforeach()

# A Python of the same version loads this bytecode, and any other compiles the source beside it.
if(PYTHON)
  execute_process(COMMAND ${PYTHON} -I -m compileall -q -b -d /dtrain --invalidation-mode unchecked-hash .
    WORKING_DIRECTORY ${folder} COMMAND_ERROR_IS_FATAL ANY)
endif()

file(GLOB_RECURSE files RELATIVE ${folder} ${folder}/*)
execute_process(COMMAND ${CMAKE_COMMAND} -E tar cf ${OUTPUT}.zip --format=zip --mtime=2020-01-01 ${files}
  WORKING_DIRECTORY ${folder} COMMAND_ERROR_IS_FATAL ANY)
file(READ ${OUTPUT}.zip hex HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," elements "${hex}")
file(WRITE ${OUTPUT} "${elements}\n")
