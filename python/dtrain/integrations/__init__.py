"""One line for each framework: `dtrain.integrations.<framework>.attach(trainer)`.

Each is imported when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["ignite", "lightning", "transformers"]

if TYPE_CHECKING:
    from dtrain.integrations import ignite, lightning, transformers
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'dtrain.integrations' has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
