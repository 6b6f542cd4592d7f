"""Loading our plug-ins as an engine does: through the entry points in setup.cfg."""

import configparser
from pathlib import Path


def advertise_entry_points(folder):
    """Make `folder`, once on the path, stand for an installed dsa-runtime."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    info = Path(folder, "dsa_runtime-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dsa-runtime\nVersion: 0\n")
    groups = setup["options.entry_points"].items()
    (info / "entry_points.txt").write_text("".join(f"[{name}]{text}\n" for name, text in groups))
    return str(folder)
