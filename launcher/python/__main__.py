"""python -u ARCHIVE PRELOAD,... (SCRIPT | -m MODULE): a template for that program's ranks."""

import sys

import dtrain_program
import dtrain_stacks
import dtrain_template

this_module = sys.modules[__name__]  # the program takes over its name, and must not free it
program = dtrain_program.Program(sys.argv[2:])
program.set_import_path()
preload = [name.strip() for name in sys.argv[1].split(",") if name]
sys.argv[:] = sys.argv[-1:]
arguments = dtrain_template.serve(preload)
dtrain_stacks.install()
program.run(arguments)
