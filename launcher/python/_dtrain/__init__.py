"""What the launcher puts into a Python rank: the probe, the standby and the fork template.

A Python of another version than the build's compiles this at every start. So parts are loaded only
when needed, and import little. Nothing here imports PyTorch before the program does.
"""

from __future__ import annotations

import sys
import zipimport

TYPE_CHECKING = False  # Importing `typing` would take as long as the whole probe.


class Harmless:
    """Ends a part of the probe that fails, and lets the program go on."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        return kind is not None and issubclass(kind, Exception)


class _Importer(zipimport.zipimporter):
    def get_filename(self, fullname: str) -> str:
        """The standard method compiles the module to find this out, and so doubles our start-up."""
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return f"{self.archive}/{fullname.replace('.', '/')}{ending}"


harmless = Harmless()
for _folder in ("", "/checks", "/probe", "/standby"):
    sys.path_importer_cache[__path__[0] + _folder] = _Importer(__path__[0] + _folder)
