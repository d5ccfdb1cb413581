"""Runs clang-tidy on the project's sources, skipping those unchanged since they last passed."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: list[str]
    # The build remakes this whenever the source, a header or a flag changes.
    object_file: Path | None

    def covers(self, files: set[Path]) -> bool:
        text = self.source.read_text()
        return any(file == self.source.resolve() or f'#include "{file}"' in text for file in files)


def without_gcc_flags(words: list[str]) -> list[str]:
    """Drops the compiler, its input and output, and GCC's precompiled header."""
    flags = []
    remaining = iter(words[1:])
    for word in remaining:
        if word in ("-o", "-c", "-include"):
            next(remaining)
        elif word != "-Winvalid-pch":
            flags.append(word)
    return flags


def find_units(build: Path) -> list[Unit]:
    """Files that are compiled as one unit are checked as one."""
    units = [
        Unit(
            Path(entry["file"]),
            without_gcc_flags(shlex.split(entry["command"])),
            build / entry["output"],
        )
        for entry in json.loads((build / "compile_commands.json").read_text())
        if build not in Path(entry["file"]).parents or "Unity" in Path(entry["file"]).parts
    ]
    # Fuzzers belong to another build, and need few more flags than the store does.
    store = next(unit for unit in units if unit.source.name == "store_state.cpp")
    flags = [*store.flags, f"-I{ROOT / 'worker'}"]
    return units + [Unit(path, flags, None) for path in ROOT.glob("tests/fuzz/*.cpp")]


def check(unit: Unit) -> bool:
    stamp = unit.object_file.with_suffix(".tidy") if unit.object_file else None
    if unit.object_file and stamp and stamp.exists():
        changed = max(unit.object_file.stat().st_mtime, (ROOT / ".clang-tidy").stat().st_mtime)
        if stamp.stat().st_mtime > changed:
            return True
    result = subprocess.run(
        [
            "clang-tidy",
            "--quiet",
            f"--config-file={ROOT / '.clang-tidy'}",
            str(unit.source),
            "--",
            *unit.flags,
        ],
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    elif stamp:
        stamp.touch()
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()
    wanted = {path.resolve() for path in arguments.files}
    units = [unit for unit in find_units(arguments.build) if not wanted or unit.covers(wanted)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if units and all(list(pool.map(check, units))) else 1


if __name__ == "__main__":
    sys.exit(main())
