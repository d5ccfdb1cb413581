"""python -u ARCHIVE PRELOAD,... (SCRIPT | -m MODULE): a template for that program's ranks."""

import sys

from _dtrain import start, user_signals
from _dtrain.standby import late_settings, template
from _dtrain.standby.program import Program

this_module = sys.modules[__name__]  # the program takes over its name, and must not free it
program = Program(sys.argv[2:])
program.set_import_path()
preload = [name.strip() for name in sys.argv[1].split(",") if name]
sys.argv[:] = sys.argv[-1:]
with user_signals.Withheld():
    arguments, variables_read = template.serve(preload)
start.start()
late_settings.watch(["torch", *preload], variables_read)
program.run(arguments)
