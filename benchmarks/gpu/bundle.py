"""Use the wheels that `make bundle` downloaded, without installing them on the host."""

import importlib.metadata
import os
import sys
import zipfile
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from benchmarks.common import log_progress
from llm.errors import UserError


def unpack(wheels: Path, site: Path) -> list[str]:
    """Unpack into `site` each wheel whose package the host lacks, and return their names."""
    installed = {canonicalize_name(package.name or "") for package in importlib.metadata.distributions()}
    supported = set(sys_tags())
    unpacked = []
    for wheel in sorted(wheels.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if name in installed:
            continue
        if supported.isdisjoint(tags):
            log_progress(f"{wheel.name} is not used: it was built for another Python or platform.")
            continue
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except zipfile.BadZipFile as error:
            raise UserError(f"{wheel} is damaged ({error}). Run `make bundle` again.") from None
        unpacked.append(str(name))
    return unpacked


def activate(wheels: Path, site: Path) -> list[str]:
    """Make the bundled packages importable by this process and its children. Returns their names."""
    site.mkdir()
    unpacked = unpack(wheels, site)
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
    try:
        importlib.metadata.version("mosaicml")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            f"Composer is neither installed nor in {wheels}. Run `make bundle` on a machine with a network, and copy "
            "that folder here with the checkout."
        ) from None
    return unpacked
