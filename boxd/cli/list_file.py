"""Reads the file of `boxd apply`, and does what only the user's side can: variables, and relative paths."""

import asyncio
import copy
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from boxd.client import Box
from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.commandline.project_settings import VARIABLE_OF
from boxd.editors.document import parse_data, read_text
from boxd.errors import BoxdError, InvalidConfigError, InvalidSpecError
from boxd.model.raw import escape, split_mount

Json = dict[str, Any]

_FROM_ENV = "from_env"
_WHAT_RUNS = ("command", "args", "cwd")


def read_list_file(file: Path) -> Json:
    """Return a list as the daemon takes it. Whatever has a wrong shape is left for the daemon to report."""
    data = parse_data(read_text(file), file)
    if not isinstance(data, dict):
        raise InvalidConfigError(f"{file} is not an object.", 'Write it like {"servers": {}, "agents": {}}.')

    here = os.getcwd() if str(file) == "-" or not file.is_file() else os.path.dirname(os.path.abspath(file))
    saved_servers = functools.cache(_fetch_saved_servers)
    unset: list[str] = []
    for name, spec in _objects_in(data.get("servers")):
        _anchor_options(spec, here)
        # A variable's value is taken as it is, so it is filled in after the paths.
        _anchor_command(spec, here, lambda name=name: saved_servers().get(name, {}))  # type: ignore[misc]
        _fill_in_variables(f"servers.{name}", spec, escape, unset)
    for name, agent in _objects_in(data.get("agents")):
        for server, binding in _objects_in(agent.get("servers")):
            _fill_in_variables(f"agents.{name}.servers.{server}", binding, str, unset)

    if unset:
        lines = "".join(f"\n  {line}" for line in unset)
        raise InvalidSpecError(f"The list needs variables that are not set:{lines}", "Set them. Nothing was changed.")
    return data


def _objects_in(table: object) -> Iterator[tuple[str, Json]]:
    if isinstance(table, dict):
        yield from ((name, value) for name, value in table.items() if isinstance(value, dict))


def _fetch_saved_servers() -> dict[str, Json]:
    return {server["name"]: server for server in asyncio.run(Box().servers())}


def _fill_in_variables(place: str, record: Json, as_literal: Callable[[str], str], unset: list[str]) -> None:
    """Replace each {"from_env": NAME} with that variable's value, and add those that have none to `unset`.

    It is an object so that no text can be taken for one. A list may be made from what tenants have typed.
    """

    def filled(field: str, value: object) -> object:
        if not isinstance(value, dict) or value.keys() != {_FROM_ENV}:
            return value
        # A CI service gives an empty variable for a secret that it lacks, which must not replace a key.
        found = os.environ.get(str(value[_FROM_ENV]))
        if not found:
            unset.append(f"{place}.{field}: {value[_FROM_ENV]}")
        return as_literal(found or "")

    for table in ("env", "headers", "oauth"):
        if isinstance(record.get(table), dict):
            record[table] = {name: filled(f"{table}.{name}", value) for name, value in record[table].items()}
    if isinstance(record.get("args"), list):
        record["args"] = [filled(f"args.{index}", word) for index, word in enumerate(record["args"])]
    if "url" in record:
        record["url"] = filled("url", record["url"])


def _anchor_options(spec: Json, here: str) -> None:
    """Make the host's paths among the `box` options absolute."""
    box = spec.get("box")
    if not isinstance(box, dict):
        return
    if "host_path" in box:
        box["host_path"] = _absolute(box["host_path"], here)
    if isinstance(box.get("mounts"), list):
        box["mounts"] = [_anchored_mount(mount, here) for mount in box["mounts"]]


def _anchored_mount(mount: object, here: str) -> object:
    if isinstance(mount, dict) and "source" in mount:
        return mount | {"source": _absolute(mount["source"], here)}
    if isinstance(mount, str):
        path, _ = split_mount(mount)
        return f"{_absolute(path, here)}{mount.removeprefix(path)}"
    return mount


def _anchor_command(spec: Json, here: str, fetch_saved: Callable[[], Json]) -> None:
    """Make the paths of the command line and of `env` absolute, as `boxd add` would in the list's directory."""
    written_args = spec.get("args") or []
    written_env = spec.get("env") or {}
    box = spec.get("box") or {}
    has_right_shape = isinstance(written_args, list) and isinstance(written_env, dict) and isinstance(box, dict)
    if not (has_right_shape and spec.get("command") and isinstance(spec["command"], str)):
        return

    # What is not text, such as a number or a variable, is no path. A word that no path can be keeps its place.
    stand_ins = {f"\0{index}": word for index, word in enumerate(written_args) if not isinstance(word, str)}
    args = [word if isinstance(word, str) else f"\0{index}" for index, word in enumerate(written_args)]
    env = {name: value for name, value in written_env.items() if isinstance(value, str)}
    cwd = spec.get("cwd") if box.get("host_path") or box.get("image") else _absolute(spec.get("cwd"), here)
    anchored: Json = {"command": spec["command"], "args": args, "env": env, "cwd": cwd, "box": copy.deepcopy(box)}
    try:
        # The same list must give the same spec to all who apply it, so their variables and settings stay out.
        make_paths_absolute(anchored, here, environment={}, read=lambda path: "")
    except (BoxdError, ValueError, TypeError):
        return
    anchored["args"] = [stand_ins.get(word, word) for word in anchored["args"]]
    added_settings = set(VARIABLE_OF.values()) - env.keys()
    spec["env"] = written_env | {name: value for name, value in anchored["env"].items() if name not in added_settings}

    # A spec that was saved through the API may look as if it had relative paths, and its export must stay the same.
    if not _runs_the_same(spec, anchored) and not _runs_the_same(spec, fetch_saved()):
        spec.update({key: anchored[key] for key in _WHAT_RUNS})
    elif not _runs_the_same(spec, anchored):
        spec["env"] = {name: spec["env"][name] for name in written_env}


def _runs_the_same(first: Json, second: Json) -> bool:
    return all((first.get(key) or None) == (second.get(key) or None) for key in _WHAT_RUNS)


def _absolute(path: object, here: str) -> object:
    if not isinstance(path, str) or not path or path.startswith("/"):
        return path
    return os.path.normpath(os.path.join(here, os.path.expanduser(path)))
