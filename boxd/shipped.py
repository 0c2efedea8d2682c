"""Where the data folders that ship with boxd are."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """The folder inside the package (in a wheel) or beside it (in a checkout)."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
