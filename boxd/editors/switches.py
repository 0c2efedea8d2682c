"""Finds the off switches and the lists of denied tools that a client keeps outside a server's entry.

They stand elsewhere in the same file, or in the client's other settings files. Pasted text has only the first kind.
"""

import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from boxd.editors.document import ConfigEntry, Editor
from boxd.editors.syntax import Node
from boxd.errors import InvalidSpecError


@dataclass
class Switches:
    """What a client's settings withhold from one server."""

    # Why it is off, each as a sentence. It is on if there is none.
    reasons: list[str] = field(default_factory=list)
    denied_tools: list[str] = field(default_factory=list)
    # Whether the client knows it by its command, and so would switch it on if that were changed.
    is_denied_by_command: bool = False

    def switch_off(self, key: str, settings: "_Settings") -> None:
        self.reasons.append(f"{key} in {settings.place} switches it off.")

    def deny_tool(self, pattern: str, key: str, settings: "_Settings") -> None:
        if pattern == "*":
            self.switch_off(key, settings)
        elif "*" in pattern:
            self.reasons.append(
                f"{key} in {settings.place} denies its tools {pattern}, and boxd takes only whole names. "
                "Give each with `boxd edit --disable-tool`, and then enable it."
            )
        else:
            self.denied_tools.append(pattern)


@dataclass(frozen=True)
class _Settings:
    """One settings file, or the part of one that is about a single project."""

    node: Node
    place: str

    def at(self, *keys: str) -> Node | None:
        node: Node | None = self.node
        for key in keys:
            node = node.get(key) if node else None
        return node

    def listed(self, key: str, kind: type = str) -> list[Any] | None:
        """None if it is not set. A list that cannot be read refuses the entry, since it may be what denies it."""
        node = self.at(*key.split("."))
        try:
            values = node.value() if node else None
        except (ValueError, RecursionError) as error:
            raise InvalidSpecError(f"{key} in {self.place} cannot be read: {error}.", "Correct that.") from None
        if values is not None and not (isinstance(values, list) and all(isinstance(each, kind) for each in values)):
            wanted = "names in quotes" if kind is str else "objects"
            raise InvalidSpecError(f"{key} in {self.place} must be a list of {wanted}.", "Correct it.")
        return values


def read_switches(entry: ConfigEntry, fields: dict[str, Any]) -> Switches:
    """`fields` are the entry's own. No two clients use the same key, so the entry's file is searched for all."""
    switches = Switches()
    own = _Settings(entry.source.root, "the file")
    for settings in _claude_projects(entry, own) + _claude_settings(entry, own):
        _apply_claude(switches, entry, fields, settings)
    _apply_claude_allow_list(switches, entry, fields, _claude_settings(entry, own))
    gemini_files = ["/etc/gemini-cli/settings.json", "~/.gemini/settings.json", ".gemini/settings.json"]
    for settings in [own, *_others(entry, Editor.GEMINI, gemini_files)]:
        _apply_gemini(switches, entry.name, settings)
    for settings in _others(entry, Editor.GEMINI, ["~/.gemini/mcp-server-enablement.json"]):
        state = settings.at(entry.name.strip().lower(), "enabled")
        if state and state.scalar is False:
            switches.switch_off("enabled", settings)
    for settings in _others(entry, Editor.CURSOR, ["~/.cursor/cli-config.json", ".cursor/cli.json"]):
        _apply_cursor(switches, entry.name, settings)
    for settings in [own, *_others(entry, Editor.ZED, ["~/.config/zed/settings.json"])]:
        _apply_zed(switches, entry.name, settings)
    return switches


def _others(entry: ConfigEntry, client: Editor, files: list[str]) -> list[_Settings]:
    """Those of the files that exist, if the entry is that client's. A relative one is in the workspace."""
    found = []
    for file in files if entry.client == client else ():
        path = Path(entry.workspace or "", os.path.expanduser(file))
        root = entry.source.other_file(path) if path.is_absolute() else None
        if root:
            found.append(_Settings(root, str(path)))
    return found


def _claude_settings(entry: ConfigEntry, own: _Settings) -> list[_Settings]:
    files = [
        "/etc/claude-code/managed-settings.json",
        os.path.join(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude", "settings.json"),
        ".claude/settings.json",
        ".claude/settings.local.json",
    ]
    return [own, *_others(entry, Editor.CLAUDE_CODE, files)]


def _claude_projects(entry: ConfigEntry, own: _Settings) -> list[_Settings]:
    """Claude Code switches a server off for one project. Where that is not known, every project has its say."""
    users_file = os.path.join(os.environ.get("CLAUDE_CONFIG_DIR") or "~", ".claude.json")
    found = []
    for settings in [own, *_others(entry, Editor.CLAUDE_CODE, [users_file])]:
        projects = settings.at("projects")
        for project in projects.members if projects else ():
            # A project is known by the top of its repository, which the entry's folder may lie below.
            is_own = entry.workspace is None or _is_in_project(entry.workspace, project.key)
            if is_own:
                found.append(_Settings(project.node, f"{settings.place}, for the project {project.key},"))
    return found


def _is_in_project(folder: str, project: str) -> bool:
    path = Path(folder)
    return path == Path(project) or (path.is_relative_to(project) and os.path.exists(f"{project}/.git"))


def _apply_claude(switches: Switches, entry: ConfigEntry, fields: dict[str, Any], settings: _Settings) -> None:
    keys = ["disabledMcpServers"]
    if not entry.source.root.get("projects"):  # The other list is about .mcp.json alone, and not ~/.claude.json.
        keys.append("disabledMcpjsonServers")
    for key in keys:
        if entry.name in (settings.listed(key) or ()):
            switches.switch_off(key, settings)
    for rule in settings.listed("deniedMcpServers", dict) or ():
        if _names_the_server(rule, entry.name, fields):
            switches.switch_off("deniedMcpServers", settings)
            switches.is_denied_by_command |= "serverCommand" in rule
    server = re.sub(r"[^A-Za-z0-9_-]", "_", entry.name)
    for rule in settings.listed("permissions.deny") or ():
        if rule.startswith(f"mcp__{server}__"):
            switches.deny_tool(rule.removeprefix(f"mcp__{server}__"), "permissions.deny", settings)
        elif rule.startswith("mcp__"):
            servers, _, tools = rule.removeprefix("mcp__").partition("__")
            if fnmatchcase(server, servers):
                switches.deny_tool(tools or "*", "permissions.deny", settings)


def _apply_claude_allow_list(
    switches: Switches, entry: ConfigEntry, fields: dict[str, Any], files: list[_Settings]
) -> None:
    """The lists of all files add up. Once they have a command or a URL, a name does not admit a server of that kind."""
    with_a_list = [settings for settings in files if settings.listed("allowedMcpServers", dict) is not None]
    rules = [rule for settings in with_a_list for rule in settings.listed("allowedMcpServers", dict) or ()]
    kind = "serverCommand" if fields.get("command") else "serverUrl"
    deciding = [rule for rule in rules if kind in rule] or rules
    if with_a_list and not any(_names_the_server(rule, entry.name, fields) for rule in deciding):
        switches.switch_off("allowedMcpServers", with_a_list[0])


def _names_the_server(rule: dict[str, Any], name: str, fields: dict[str, Any]) -> bool:
    if "serverCommand" in rule:
        return bool(rule["serverCommand"] == [fields.get("command"), *fields.get("args", ())])
    if "serverUrl" in rule:
        url = str(fields.get("url", "")).lower()
        pattern = str(rule["serverUrl"]).lower().rstrip("/")
        return bool(url) and any(fnmatchcase(text, pattern) for text in (url, f"{url}/", url.rstrip("/")))
    return rule.get("serverName") == name


def _apply_gemini(switches: Switches, name: str, settings: _Settings) -> None:
    """The second key of each pair is the older spelling."""

    def names(key: str) -> list[str]:
        return [each.strip().lower() for each in settings.listed(key) or ()]

    for key in ("mcp.excluded", "excludeMCPServers"):
        if name.strip().lower() in names(key):
            switches.switch_off(key, settings)
    for key in ("mcp.allowed", "allowMCPServers"):
        if names(key) and name.strip().lower() not in names(key):  # An empty list allows all.
            switches.switch_off(key, settings)
    for key in ("tools.exclude", "excludeTools"):
        for tool in settings.listed(key) or ():
            prefix = next((each for each in (f"mcp_{name}_", f"{name}__") if tool.startswith(each)), None)
            if prefix:
                switches.deny_tool(tool.removeprefix(prefix), key, settings)
            elif tool in ("*", "mcp_*"):
                switches.switch_off(key, settings)
            elif re.fullmatch(r"[\w.-]+", tool):  # A bare name denies the tool of any server.
                switches.deny_tool(tool, key, settings)


def _apply_cursor(switches: Switches, name: str, settings: _Settings) -> None:
    for rule in settings.listed("permissions.deny") or ():
        found = re.fullmatch(r"Mcp\((?P<server>.+):(?P<tool>[^:]+)\)", rule)
        if found and fnmatchcase(name, found["server"]):
            switches.deny_tool(found["tool"], "permissions.deny", settings)


def _apply_zed(switches: Switches, name: str, settings: _Settings) -> None:
    """Each of Zed's profiles has its own choice of tools. The default profile's is taken."""
    chosen = settings.at("agent", "default_profile")
    profile = str(chosen.scalar) if chosen else "write"
    tools = settings.at("agent", "profiles", profile, "context_servers", name, "tools")
    switches.denied_tools += [tool.key for tool in (tools.members if tools else ()) if tool.node.scalar is False]
