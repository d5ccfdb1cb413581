"""Runs a script or module in a forked rank as `python` itself would have."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import sys
import types
import zipfile


class Program:
    def __init__(self, command: list[str]) -> None:
        """`command` is what follows `python -u`."""
        self._is_module = command[0] == "-m"
        self._own_words = command[: 2 if self._is_module else 1]
        self._target = self._own_words[-1]
        self._is_package = not self._is_module and (
            os.path.isdir(self._target) or zipfile.is_zipfile(self._target)
        )

    def set_import_path(self) -> None:
        """Replaces our archive at the head of sys.path with what Python would have put there."""
        sys.path_importer_cache.pop(sys.path.pop(0), None)
        if self._is_package:
            sys.path.insert(0, os.path.abspath(self._target))
        elif not getattr(sys.flags, "safe_path", False):
            sys.path.insert(
                0,
                os.getcwd() if self._is_module else os.path.dirname(os.path.realpath(self._target)),
            )

    def run(self, arguments: list[str]) -> None:
        sys.argv[:] = ["-m" if self._is_module else self._target, *arguments]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[2:] = [*self._own_words, *arguments]
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        sys.modules["__main__"] = main
        try:
            if self._is_module or self._is_package:
                # This is the function that the interpreter calls for both.
                name = self._target if self._is_module else "__main__"
                runpy._run_module_as_main(name, alter_argv=self._is_module)  # type: ignore[attr-defined]
            else:
                path = os.path.join(os.getcwd(), self._target)
                loader = importlib.machinery.SourceFileLoader("__main__", path)
                vars(main).update(__file__=path, __cached__=None, __loader__=loader)
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        except BaseException as error:
            hide_our_frames(error)
            raise


def hide_our_frames(error: BaseException) -> None:
    """The interpreter still ends the process, so its status and clean-up are the usual ones."""
    programs_frames = error.__traceback__.tb_next if error.__traceback__ else None
    hook = sys.excepthook

    def report(
        kind: type[BaseException], value: BaseException, _: types.TracebackType | None
    ) -> None:
        sys.excepthook = hook
        hook(kind, value.with_traceback(programs_frames), programs_frames)

    sys.excepthook = report
