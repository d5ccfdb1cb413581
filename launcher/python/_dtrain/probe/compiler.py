"""Keeps the probe's code from torch.compile, which would change what the program computes."""

from __future__ import annotations

from typing import Any


class Shield:
    """Between two graphs the program runs eagerly, but each function that it calls is compiled."""

    def __init__(self, torch: Any) -> None:
        self.is_tracing = (
            getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
        )
        self.has_met_compiler = False
        self._set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    def call(self, function: Any, argument: Any) -> None:
        compiler = self._set_compiler(None)
        try:
            self.has_met_compiler |= compiler is not None
            function(argument)
        finally:
            self._set_compiler(compiler)
