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

# Each client's other settings files. A relative path starts at the workspace.
_GEMINI_FILES = ["/etc/gemini-cli/settings.json", "~/.gemini/settings.json", ".gemini/settings.json"]
_GEMINI_ENABLEMENT_FILES = ["~/.gemini/mcp-server-enablement.json"]
_CURSOR_FILES = ["~/.cursor/cli-config.json", ".cursor/cli.json"]
_OPENCODE_FILES = ["~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc"]
_ZED_FILES = ["~/.config/zed/settings.json"]


@dataclass
class Switches:
    """What a client's settings withhold from one server."""

    # The reasons why the server is off, each as a sentence. It is on if there are none.
    reasons: list[str] = field(default_factory=list)
    denied_tools: list[str] = field(default_factory=list)
    # Whether the client knows it by its command, and so would switch it on if that were changed.
    is_denied_by_command: bool = False

    def switch_off(self, key: str, settings: "_Settings") -> None:
        """Record that `key` in these settings switches the server off."""
        self.reasons.append(f"{key} in {settings.place} switches it off.")

    def deny_tool(self, pattern: str, key: str, settings: "_Settings") -> None:
        """Record that `key` in these settings denies the tools that match `pattern`.

        A spec cannot deny tools by a wildcard, so such a pattern switches the whole server off.
        """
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
    # How a message names these settings.
    place: str

    def find(self, *keys: str) -> Node | None:
        """Return the value at this path of keys, or None if it is not set."""
        node = self.node
        for key in keys:
            child = node.get(key)
            if child is None:
                return None
            node = child
        return node

    def get_list(self, key: str, item_type: type = str) -> list[Any] | None:
        """Return the list at a dotted key, or None if it is not set.

        A list that cannot be read raises InvalidSpecError, since it may be the one that denies the server.
        """
        node = self.find(*key.split("."))
        try:
            values = node.value() if node else None
        except (ValueError, RecursionError) as error:
            raise InvalidSpecError(f"{key} in {self.place} cannot be read: {error}.", "Correct that.") from None
        if values is None:
            return None

        if not isinstance(values, list) or not all(isinstance(item, item_type) for item in values):
            wanted = "names in quotes" if item_type is str else "objects"
            raise InvalidSpecError(f"{key} in {self.place} must be a list of {wanted}.", "Correct it.")
        return values


def read_switches(entry: ConfigEntry, fields: dict[str, Any]) -> Switches:
    """Find what the client's settings withhold from an entry, whose own fields are `fields`.

    No two clients use the same key, so the entry's own file is searched for the keys of every client.
    """
    switches = Switches()
    own = _Settings(entry.source.root, "the file")

    claude_projects = _claude_projects(entry, own)
    claude_files = _claude_settings(entry, own)
    for settings in claude_projects + claude_files:
        _apply_claude_denials(switches, entry, fields, settings)
        _apply_claude_permissions(switches, entry.name, settings)
    _apply_claude_allow_list(switches, entry, fields, claude_files)

    for settings in [own, *_other_settings(entry, Editor.GEMINI, _GEMINI_FILES)]:
        _apply_gemini_server_lists(switches, entry.name, settings)
        _apply_gemini_tool_lists(switches, entry.name, settings)
    for settings in _other_settings(entry, Editor.GEMINI, _GEMINI_ENABLEMENT_FILES):
        _apply_gemini_enablement(switches, entry.name, settings)

    for settings in _other_settings(entry, Editor.CURSOR, _CURSOR_FILES):
        _apply_cursor(switches, entry.name, settings)

    for settings in [own, *_other_settings(entry, Editor.ZED, _ZED_FILES)]:
        _apply_zed(switches, entry.name, settings)

    if entry.client == Editor.OPENCODE:
        _apply_opencode(switches, entry.name, [*_other_settings(entry, Editor.OPENCODE, _OPENCODE_FILES), own])
    return switches


def _other_settings(entry: ConfigEntry, client: Editor, files: list[str]) -> list[_Settings]:
    """Read those of a client's files that exist. There are none if the entry belongs to another client."""
    if entry.client != client:
        return []

    found = []
    for file in files:
        path = Path(entry.workspace or "", os.path.expanduser(file))
        if not path.is_absolute():  # The file is in the workspace, which is not known.
            continue
        root = entry.source.other_file(path)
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
    return [own, *_other_settings(entry, Editor.CLAUDE_CODE, files)]


def _claude_projects(entry: ConfigEntry, own: _Settings) -> list[_Settings]:
    """Return Claude Code's settings for the entry's project, or for every project if the entry's is not known."""
    users_file = os.path.join(os.environ.get("CLAUDE_CONFIG_DIR") or "~", ".claude.json")
    found = []
    for settings in [own, *_other_settings(entry, Editor.CLAUDE_CODE, [users_file])]:
        for project in settings.node.members_of("projects"):
            if entry.workspace is None or _is_in_project(entry.workspace, project.key):
                found.append(_Settings(project.node, f"{settings.place}, for the project {project.key},"))
    return found


def _is_in_project(folder: str, project: str) -> bool:
    """Claude Code knows a project by the top of its repository, so a folder below that belongs to it too."""
    path = Path(folder)
    return path == Path(project) or (path.is_relative_to(project) and os.path.exists(f"{project}/.git"))


def _apply_claude_denials(switches: Switches, entry: ConfigEntry, fields: dict[str, Any], settings: _Settings) -> None:
    keys = ["disabledMcpServers"]
    # The second list is only about the servers of .mcp.json. A file with `projects` is ~/.claude.json.
    if not entry.source.root.get("projects"):
        keys.append("disabledMcpjsonServers")
    for key in keys:
        if entry.name in (settings.get_list(key) or ()):
            switches.switch_off(key, settings)

    for rule in settings.get_list("deniedMcpServers", dict) or ():
        if _rule_matches(rule, entry.name, fields):
            switches.switch_off("deniedMcpServers", settings)
            if "serverCommand" in rule:
                switches.is_denied_by_command = True


def _apply_claude_permissions(switches: Switches, name: str, settings: _Settings) -> None:
    """Apply the rules of the form `mcp__SERVER__TOOL` or `mcp__SERVER`, where either part may have wildcards."""
    server = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    tool_prefix = f"mcp__{server}__"
    for rule in settings.get_list("permissions.deny") or ():
        if rule.startswith(tool_prefix):
            switches.deny_tool(rule.removeprefix(tool_prefix), "permissions.deny", settings)
        elif rule.startswith("mcp__"):
            server_pattern, _, tool_pattern = rule.removeprefix("mcp__").partition("__")
            if fnmatchcase(server, server_pattern):
                switches.deny_tool(tool_pattern or "*", "permissions.deny", settings)


def _apply_claude_allow_list(
    switches: Switches, entry: ConfigEntry, fields: dict[str, Any], files: list[_Settings]
) -> None:
    """Switch the server off if any file has an allow list, and the lists of all files together do not admit it."""
    files_with_a_list = []
    rules = []
    for settings in files:
        allowed = settings.get_list("allowedMcpServers", dict)
        if allowed is not None:
            files_with_a_list.append(settings)
            rules += allowed
    if not files_with_a_list:
        return

    # Once a rule has a command, a name no longer admits a local server. The same holds for a URL and a remote server.
    exact_key = "serverCommand" if fields.get("command") else "serverUrl"
    exact_rules = [rule for rule in rules if exact_key in rule]
    if not any(_rule_matches(rule, entry.name, fields) for rule in exact_rules or rules):
        switches.switch_off("allowedMcpServers", files_with_a_list[0])


def _rule_matches(rule: dict[str, Any], name: str, fields: dict[str, Any]) -> bool:
    """Tell whether a rule of Claude Code's means this server, by its command, its URL or its name."""
    if "serverCommand" in rule:
        return bool(rule["serverCommand"] == [fields.get("command"), *fields.get("args", ())])
    if "serverUrl" in rule:
        url = str(fields.get("url", "")).lower()
        pattern = str(rule["serverUrl"]).lower().rstrip("/")
        spellings = (url, f"{url}/", url.rstrip("/"))
        return bool(url) and any(fnmatchcase(spelling, pattern) for spelling in spellings)
    return rule.get("serverName") == name


def _normalize_gemini_name(name: str) -> str:
    return name.strip().lower()


def _apply_gemini_server_lists(switches: Switches, name: str, settings: _Settings) -> None:
    def servers_in(key: str) -> list[str]:
        return [_normalize_gemini_name(listed) for listed in settings.get_list(key) or ()]

    # The second key of each pair is the older spelling.
    server = _normalize_gemini_name(name)
    for key in ("mcp.excluded", "excludeMCPServers"):
        if server in servers_in(key):
            switches.switch_off(key, settings)
    for key in ("mcp.allowed", "allowMCPServers"):
        allowed = servers_in(key)
        if allowed and server not in allowed:  # An empty list allows every server.
            switches.switch_off(key, settings)


def _apply_gemini_tool_lists(switches: Switches, name: str, settings: _Settings) -> None:
    for key in ("tools.exclude", "excludeTools"):  # The second key is the older spelling.
        for tool in settings.get_list(key) or ():
            if tool.startswith(f"mcp_{name}_"):
                switches.deny_tool(tool.removeprefix(f"mcp_{name}_"), key, settings)
            elif tool.startswith(f"{name}__"):
                switches.deny_tool(tool.removeprefix(f"{name}__"), key, settings)
            elif tool in ("*", "mcp_*"):
                switches.switch_off(key, settings)
            elif re.fullmatch(r"[\w.-]+", tool):  # A bare name denies that tool of any server.
                switches.deny_tool(tool, key, settings)


def _apply_gemini_enablement(switches: Switches, name: str, settings: _Settings) -> None:
    enabled = settings.find(_normalize_gemini_name(name), "enabled")
    if enabled and enabled.scalar is False:
        switches.switch_off("enabled", settings)


def _apply_cursor(switches: Switches, name: str, settings: _Settings) -> None:
    for rule in settings.get_list("permissions.deny") or ():
        found = re.fullmatch(r"Mcp\((?P<server>.+):(?P<tool>[^:]+)\)", rule)
        if found and fnmatchcase(name, found["server"]):
            switches.deny_tool(found["tool"], "permissions.deny", settings)


def _apply_zed(switches: Switches, name: str, settings: _Settings) -> None:
    """Deny the tools that Zed's default profile switches off. Each of its profiles has its own choice of tools."""
    default_profile = settings.find("agent", "default_profile")
    profile = str(default_profile.scalar) if default_profile else "write"
    server = settings.find("agent", "profiles", profile, "context_servers", name)
    if server:
        switches.denied_tools += [tool.key for tool in server.members_of("tools") if tool.node.scalar is False]


@dataclass(frozen=True)
class _OpencodeRule:
    """Whether opencode denies the tools whose names match a pattern."""

    pattern: str
    denies: bool
    # Where the rule is written.
    key: str
    settings: _Settings


def _apply_opencode(switches: Switches, name: str, files: list[_Settings]) -> None:
    """opencode calls a tool SERVER_TOOL, and the last rule that matches it wins.

    A rule that allows only a part of what an earlier one denies is not followed.
    """
    prefix = re.sub("[^A-Za-z0-9_-]", "_", name) + "_"
    denials: dict[str, _OpencodeRule] = {}
    for rule in _opencode_rules(files):
        if rule.pattern.endswith("*") and fnmatchcase(prefix, rule.pattern):
            denials.clear()
            tools = "*"
        elif rule.pattern.startswith((prefix, "*")):
            tools = rule.pattern.removeprefix(prefix).replace("?", "*")
        else:
            continue

        if rule.denies:
            denials[tools] = rule
        else:
            denials.pop(tools, None)

    for tools, rule in denials.items():
        switches.deny_tool(tools, rule.key, rule.settings)


def _opencode_rules(files: list[_Settings]) -> list[_OpencodeRule]:
    """Return the rules in their order: opencode 1's `tools` and `permission`, and then opencode 2's `permissions`."""
    # opencode 1 merges these objects, so a pattern that is written again keeps its first place.
    merged: dict[str, _OpencodeRule] = {}
    for key in ("tools", "permission"):
        for settings in files:
            whole = settings.find(key)
            if whole and whole.scalar == "deny":
                merged["*"] = _OpencodeRule("*", denies=True, key=key, settings=settings)
            for member in settings.node.members_of(key):
                effect = (member.node.get("*") or member.node).scalar
                merged[member.key] = _OpencodeRule(member.key, effect in (False, "deny"), key, settings)

    rules = list(merged.values())
    for settings in files:
        for written in settings.get_list("permissions", dict) or ():
            # The tools of a server have no resources, so a rule about certain ones is not about them.
            if written.get("resource", "*") == "*":
                denies = written.get("effect") == "deny"
                rules.append(_OpencodeRule(str(written.get("action")), denies, "permissions", settings))
    return rules
