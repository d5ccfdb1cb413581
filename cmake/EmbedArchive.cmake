# cmake -DFILES=a.py,b.py -DOUTPUT=x.inc -P EmbedArchive.cmake
# Zips FILES from the working directory, and writes the bytes as the elements of a C++ array.
string(REPLACE "," ";" files "${FILES}")
file(ARCHIVE_CREATE OUTPUT ${OUTPUT}.zip PATHS ${files} FORMAT zip MTIME "2020-01-01")
file(READ ${OUTPUT}.zip hex HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," elements "${hex}")
file(WRITE ${OUTPUT} "${elements}\n")
