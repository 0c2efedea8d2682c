"""Replacing a user's file."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from boxd.errors import ConflictError, InvalidConfigError, is_disk_full
from boxd.model.config import parse_config, read_config_text


def replace_text(file: Path, text: str, *, was: str | None = None) -> None:
    """Atomically. Keeps the file's mode and owner, and writes through a link. `was` is what it must still hold."""
    real = file.resolve()
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=real.parent) as scratch:
            draft = Path(scratch, real.name)
            with draft.open("xb") as writer:
                writer.write(text.encode())
                writer.flush()
                os.fsync(writer.fileno())
            model = real if real.exists() else real.parent
            if os.geteuid() == 0:
                os.chown(draft, model.stat().st_uid, model.stat().st_gid)
            if real.exists():
                shutil.copymode(real, draft)
            if was is not None and real.read_bytes() != was.encode():
                raise ConflictError(f"{file} was changed meanwhile, so it is left as it is.", "Run this again.")
            draft.replace(real)
    except OSError as error:
        hint = "Free some space. The file is as it was." if is_disk_full(error) else "Run this as the file's owner."
        raise InvalidConfigError(f"Cannot write {file}: {error.strerror}.", hint) from None


def edit_config(file: Path, change: Callable[[Any], object]) -> None:
    """Change boxd.toml as a tomlkit document, which keeps its comments and layout."""
    import tomlkit

    text = read_config_text(file, required=False)
    parse_config(text, file)
    change(document := tomlkit.parse(text))
    if (changed := tomlkit.dumps(document)) != text:
        parse_config(changed, file)
        replace_text(file, changed)
