"""scikit-build-core's build back end, which here also tags a wheel with the glibc that it needs.

The tag is read from the built files, since it depends on which toolchain CMake found.
"""

from __future__ import annotations

import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

OLDEST_GLIBC = 28
PART_OF_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|util)\.so|ld-linux|ld64")


def needs_of(binary: bytes) -> tuple[list[str], list[str]]:
    """Returns the shared libraries, and the versions of their symbols."""
    elf = ELFFile(io.BytesIO(binary))
    libraries = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    wanted = elf.get_section_by_name(".gnu.version_r")
    versions = [one.name for _, group in wanted.iter_versions() for one in group] if wanted else []
    return libraries, versions


def glibc_needed_by(wheel: Path) -> int | None:
    """Returns its minor version, or None if the wheel needs anything else."""
    with zipfile.ZipFile(wheel) as archive:
        files = [archive.read(name) for name in archive.namelist()]
    newest = OLDEST_GLIBC
    for libraries, versions in (needs_of(one) for one in files if one.startswith(b"\x7fELF")):
        matches = [re.match(r"GLIBC_2\.(\d+)", version) for version in versions]
        if not (matches and all(matches) and all(map(PART_OF_GLIBC.match, libraries))):
            return None
        newest = max(newest, *(int(match[1]) for match in matches if match))
    return newest


def build_wheel(wheel_directory: str, *arguments: Any, **options: Any) -> str:
    wheel = Path(wheel_directory, build.build_wheel(wheel_directory, *arguments, **options))
    glibc = glibc_needed_by(wheel)
    if glibc is None:
        return wheel.name
    platform = wheel.stem.split("-")[-1].replace("linux", f"manylinux_2_{glibc}")
    retag = [sys.executable, "-m", "wheel", "tags", "--remove", f"--platform-tag={platform}", wheel]
    return subprocess.check_output(retag, text=True).strip()
