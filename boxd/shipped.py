"""Finds the data folders that ship with boxd, such as `profiles`."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """Return the path of a data folder. It is inside the package in a wheel, and beside the package in a checkout."""
    package = Path(__file__).parent
    if (package / folder).is_dir():
        return package / folder
    return package.parent / folder
