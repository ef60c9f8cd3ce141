"""Install conda-forge packages, without their dependencies: conda_install.py PREFIX SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, MatchSpec, Platform, RepoDataRecord, install


async def newest(gateway: Gateway, spec: str) -> RepoDataRecord:
    found = await gateway.query(
        ["conda-forge"], [Platform.current(), "noarch"], [MatchSpec(spec)], recursive=False
    )
    records = [record for platform in found for record in platform]
    if not records:
        sys.exit(f"conda-forge has no {spec} for {Platform.current()}")
    return max(records, key=lambda record: (record.version, record.build_number))


async def main(prefix: Path, specs: list[str]) -> None:
    gateway = Gateway()
    records = [await newest(gateway, spec) for spec in specs]
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads can crash an interpreter that shuts down in the usual way.
    os._exit(0)
