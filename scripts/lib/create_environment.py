"""Makes a conda environment from conda-forge with py-rattler, so that no conda is needed.

DTRAIN_CONDA_CHANNEL names a mirror of conda-forge.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import sys

import rattler


async def create(prefix: str, packages: list[str], channels: list[str]) -> None:
    overrides = rattler.VirtualPackageOverrides.from_env()
    records = await rattler.solve(
        channels,
        [rattler.MatchSpec(package) for package in packages],
        virtual_packages=rattler.VirtualPackage.detect(overrides),
    )
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channel", action="append", default=[], help="to prefer to conda-forge")
    parser.add_argument("prefix")
    parser.add_argument("packages", nargs="+")
    arguments = parser.parse_args()
    channels = [*arguments.channel, os.environ.get("DTRAIN_CONDA_CHANNEL", "conda-forge")]
    try:
        asyncio.run(create(arguments.prefix, arguments.packages, channels))
    except Exception as error:
        sys.exit(f"cannot install into {arguments.prefix}: {error}")


if __name__ == "__main__":
    main()
