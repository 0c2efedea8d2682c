"""Zips bundles for the tests."""

import io
import json
import warnings
import zipfile


def manifest(command="python", args=("${__dirname}/server/main.py",), env=None, *, type="python", **more):
    config = {"command": command, "args": list(args), "env": env or {}}
    server = {"type": type, "entry_point": "server/main.py", "mcp_config": config}
    return {"manifest_version": "0.3", "name": "notes", "version": "1.0.0", "server": server} | more


def member(name, mode):
    info = zipfile.ZipInfo(name)
    info.external_attr = mode << 16
    return info


def zipped(*entries, method=zipfile.ZIP_DEFLATED):
    """Each entry is a name or a `member`, and its content."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w") as archive:
        for name, content in entries:
            archive.writestr(name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def bundle(document=None, files=None):
    files = {"manifest.json": json.dumps(document or manifest()), "server/main.py": "", **(files or {})}
    return zipped(*files.items())


async def in_pieces(content):
    for start in range(0, len(content), 100_000):
        yield content[start : start + 100_000]
