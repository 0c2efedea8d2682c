"""Changes a user's files, so that each has either all of a change or none of it."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from boxd.errors import ConflictError, InvalidConfigError, is_disk_full
from boxd.model.config import parse_config, read_config_text


def replace_text(file: Path, text: str, *, was: str | None = None, encoding: str = "utf-8") -> None:
    """Replace a file's content atomically. The file keeps its mode and its owner, and a link stays a link.

    If `was` is given and the file no longer holds that text, this raises ConflictError and changes nothing.
    """
    target = file.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Only this user can enter the directory, so nobody reads the draft before it has the file's mode.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            _write_to_disk(draft, text.encode(encoding))
            _copy_permissions(target, draft)
            if was is not None and target.read_bytes() != was.encode(encoding):
                raise ConflictError(f"{file} was changed meanwhile, so it is left as it is.", "Run this again.")
            draft.replace(target)
    except OSError as error:
        hint = "Free some space. The file is as it was." if is_disk_full(error) else "Run this as the file's owner."
        raise InvalidConfigError(f"Cannot write {file}: {error.strerror}.", hint) from None


def edit_config(file: Path, change: Callable[[Any], object]) -> None:
    """Let `change` edit boxd.toml as a tomlkit document, which keeps its comments and its layout.

    The file must be a valid config both before and after.
    """
    import tomlkit

    text = read_config_text(file, required=False)
    parse_config(text, file)

    document = tomlkit.parse(text)
    change(document)
    changed = tomlkit.dumps(document)
    if changed != text:
        parse_config(changed, file)
        replace_text(file, changed)


def _write_to_disk(file: Path, content: bytes) -> None:
    with file.open("xb") as writer:
        writer.write(content)
        writer.flush()
        os.fsync(writer.fileno())


def _copy_permissions(target: Path, draft: Path) -> None:
    # Under sudo the file must not become root's. A new one goes to the owner of its directory.
    if os.geteuid() == 0:
        status = target.stat() if target.exists() else target.parent.stat()
        os.chown(draft, status.st_uid, status.st_gid)
    if target.exists():
        shutil.copymode(target, draft)
