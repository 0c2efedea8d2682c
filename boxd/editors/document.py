"""Finds the servers in a client's config file, and tells which client's it is."""

import codecs
import contextlib
import os
import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from boxd.editors.syntax import Member, Node, parse_json, parse_toml
from boxd.errors import InvalidConfigError
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json

MAX_FILE_MB = 16
MAX_ENTRIES = 1000
WHERE_SERVERS_STAND = "They stand under mcpServers, servers, context_servers, mcp_servers or mcp."

Language = Literal["JSON", "TOML", "YAML"]


class Editor(StrEnum):
    """An MCP client whose config files boxd can read."""

    CLAUDE_DESKTOP = "claude-desktop"
    CLAUDE_CODE = "claude-code"
    CURSOR = "cursor"
    VSCODE = "vscode"
    WINDSURF = "windsurf"
    CLINE = "cline"
    ZED = "zed"
    CODEX = "codex"
    GEMINI = "gemini"
    OPENCODE = "opencode"
    LIBRECHAT = "librechat"
    LANGBOT = "langbot"


# A file's client is told by the end of its path, or else by the key of its table of servers, or else by a key that only
# one client has in its entries. Many clients use `mcpServers`, so that key tells nothing.
_CLIENT_BY_PATH = {
    r"claude_desktop_config.*": Editor.CLAUDE_DESKTOP,
    r"\.mcp\.json|\.claude\.json": Editor.CLAUDE_CODE,
    r"\.cursor/[^/]+": Editor.CURSOR,
    r"\.codeium/.+": Editor.WINDSURF,
    r"(cline_)?mcp_settings\.json|\.roo/[^/]+": Editor.CLINE,
    r"\.gemini/[^/]+": Editor.GEMINI,
    r"opencode\.jsonc?": Editor.OPENCODE,
    r"librechat[^/]*\.ya?ml": Editor.LIBRECHAT,
}
_CLIENT_BY_TABLE = {
    "servers": Editor.VSCODE,
    "context_servers": Editor.ZED,
    "mcp_servers": Editor.CODEX,
    "mcpServers": None,
}
_CLIENT_BY_KEY = {
    **dict.fromkeys(("autoApprove", "alwaysAllow", "transportType"), Editor.CLINE),
    **dict.fromkeys(("trust", "includeTools", "excludeTools", "httpUrl"), Editor.GEMINI),
    **dict.fromkeys(("initTimeout", "customUserVars", "serverInstructions", "chatMenu"), Editor.LIBRECHAT),
}
# An object with one of these keys is a server.
_SERVER_KEYS = ("command", "url", "serverUrl", "httpUrl", "extra_args", "box")
_LIKE_A_SERVER_TABLE = re.compile(r"(?i)(.*\.)?mcp([._-]?servers?)?")
# A file in one of these folders belongs to the project that has the folder.
_PROJECT_FOLDERS = (".vscode", ".cursor", ".gemini", ".codex", ".roo", ".zed", ".opencode")
_PROJECT_FILES = (".mcp.json", "opencode.json", "opencode.jsonc")
_USER_LEVEL_FILE = re.compile(
    r"(?i).*(/\.config/.*|/\.codeium/.*|/\.claude\.json|claude_desktop_config.*|mcp_settings\.json)"
)
_CODEX_TABLE_HEADER = re.compile(r"^[ \t\ufeff]*\[[ \t]*mcp_servers\b", re.MULTILINE)
_YAML_LIST_KEY = re.compile(r"(?m)^\ufeff?(?:servers|agents):[ \t]*\r?$")
_YAML_SERVERS_KEY = re.compile(r"^\ufeff?mcpServers:[ \t]*(#.*)?\r?\n\s*+(?![{\[]|/[/*])", re.MULTILINE)
# Windows PowerShell writes UTF-16, with a BOM.
_ENCODING_BY_BOM = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_CODE_FENCE = re.compile(r"^[ \t\ufeff]*```", re.MULTILINE)
_STDIN_FD = 0


@dataclass
class ConfigSource:
    """The file that entries come from. It also reads and caches their client's other settings files."""

    root: Node
    language: Language
    # None for pasted text, which must get nothing from this machine's files.
    path: Path | None
    _parsed_files: dict[Path, Node | None] = field(default_factory=dict)

    def other_file(self, path: Path) -> Node | None:
        """Return another JSON file of the client, parsed, or None if it does not exist."""
        if self.path is None:
            return None
        if path not in self._parsed_files:
            try:
                self._parsed_files[path] = parse_json(read_text(path)) if os.path.isfile(path) else None
            except (ValueError, RecursionError) as error:
                raise InvalidConfigError(
                    f"{path} may switch it off, and is not valid JSON: {error}.", "Correct that file."
                ) from None
        return self._parsed_files[path]


@dataclass(frozen=True)
class ConfigEntry:
    """One server of a client's file, as it is written there."""

    name: str
    node: Node
    client: Editor | None
    # The folder that the client has open when it runs this server, where the file tells that.
    workspace: str | None
    # Whether a later entry of the same table has the same name, and so wins in the client.
    is_shadowed: bool
    source: ConfigSource

    @property
    def project(self) -> str | None:
        """The folder that it is listed under, in a file that has the servers of several projects."""
        for project in self.source.root.members_of("projects"):
            servers = project.node.get("mcpServers")
            if servers and servers.start <= self.node.start < servers.end:
                return project.key
        return None

    @property
    def is_of_a_project(self) -> bool:
        """Whether its client runs it for one project only."""
        path = self.source.path
        return self.project is not None or (path is not None and _is_project_file(path))

    @property
    def is_spec(self) -> bool:
        """Whether it is in boxd's own form, as `boxd export --specs` writes it."""
        return self.node.get("box") is not None

    @property
    def file_sandboxes(self) -> list[Node]:
        """The `sandbox` objects in which VS Code keeps its rules for all servers of the file."""
        # Gemini CLI has a switch of the same name, which is not an object.
        members = _top_level_members(self.source.root)
        return [member.node for member in members if member.key == "sandbox" and member.node.kind == "object"]


@dataclass(frozen=True)
class Document:
    """A client's file, and the servers in it."""

    text: str
    language: Language
    root: Node
    entries: list[ConfigEntry]
    # VS Code's defaults for ${input:ID}.
    input_defaults: dict[str, str]


@dataclass(frozen=True)
class _NamedServer:
    """One server of a table, with the name that it has there."""

    name: str
    node: Node


@dataclass(frozen=True)
class _ServerTable:
    """One group of servers in a file, such as `mcpServers` or the servers of one project."""

    servers: list[_NamedServer]
    # The client that the place of the table points to, if any.
    client: Editor | None
    workspace: str | None


@dataclass(frozen=True)
class FileText:
    """A file's text with its BOM and its line ends, and the encoding that turns it into the same bytes again."""

    text: str
    encoding: str


def read_text(path: Path) -> str:
    """Return the text of a client's file, or of stdin for `-`."""
    return read_file(path).text


def read_file(path: Path) -> FileText:
    """Read a client's file, or stdin for `-`, so that it can be written back."""
    max_bytes = MAX_FILE_MB * MEGABYTE
    try:
        with open(_STDIN_FD if str(path) == "-" else path, "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidConfigError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(content) > max_bytes:
        raise InvalidConfigError(
            f"{path} is larger than {MAX_FILE_MB} MB.", "Copy its servers into a file of their own."
        )

    encoding = _ENCODING_BY_BOM.get(content[:2], "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidConfigError(f"{path} is not UTF-8 text, nor UTF-16 with a BOM.", "Save it as UTF-8.")
    return FileText(text, encoding)


def parse_document(
    text: str, path: Path | None, client: Editor | None = None, workspace: str | None = None
) -> Document:
    """Parse a client's file and find its servers. Raises InvalidConfigError.

    `path` is None for pasted text. `client` and `workspace` are worked out from the file unless they are given.
    """
    language = _language_of(text, path)
    root = _parse(text, path, language)

    if path:
        absolute_path = os.path.abspath(path)
        client = client or _client_by_path(absolute_path)
        workspace = workspace or _workspace_of_file(Path(absolute_path))

    # A file may be one bare server, which is then named after the file.
    default_name = path.stem if path and str(path) != "-" else "server"
    source = ConfigSource(root, language, path)
    entries = []
    for table in _find_tables(root, default_name, workspace):
        entries += _entries_of_table(table, client, source)
    if len(entries) > MAX_ENTRIES:
        raise InvalidConfigError(f"{path or 'The text'} has more than {MAX_ENTRIES} servers.", "Split it.")
    return Document(text, language, root, entries, _input_defaults(root))


def parse_data(text: str, path: Path) -> object:
    """Parse a file of boxd's own, in any of the forms that a client's file may have. Raises InvalidConfigError."""
    # Plain JSON is parsed many times faster in this way.
    with contextlib.suppress(InvalidConfigError):
        return read_json(text.encode(), InvalidConfigError)

    language = _language_of(text, path)
    if language == "JSON" and _YAML_LIST_KEY.search(text):
        language = "YAML"
    try:
        return _parse(text, path, language).value()
    except ValueError as error:
        raise InvalidConfigError(f"{path} is not valid {language}: {error}.", "Correct that.") from None
    except RecursionError:
        raise InvalidConfigError(f"{path} is nested too deeply.", "Correct that.") from None


def unrecognised_servers(document: Document) -> list[str]:
    """Return the names of what seem to be local servers, in places where no client that boxd knows keeps them."""
    entry_ids = {id(entry.node) for entry in document.entries}

    def other_members(node: Node) -> list[Member]:
        return [member for member in node.members if id(member.node) not in entry_ids]

    names = []
    unvisited = [document.root]
    while unvisited:
        for member in other_members(unvisited.pop()):
            unvisited.append(member.node)
            if not _LIKE_A_SERVER_TABLE.fullmatch(member.key):
                continue
            for server in other_members(member.node):
                if server.node.get("command") or server.node.get("cmd"):
                    names.append(server.key)
    return names


def _language_of(text: str, path: Path | None) -> Language:
    suffix = path.suffix if path else ""
    if suffix in (".yaml", ".yml"):
        return "YAML"
    if suffix == ".toml" or _CODEX_TABLE_HEADER.search(text):
        return "TOML"
    return "YAML" if _YAML_SERVERS_KEY.search(text) else "JSON"


def _parse(text: str, path: Path | None, language: Language) -> Node:
    try:
        if language == "YAML":
            from boxd.editors.yaml_syntax import parse_yaml

            return parse_yaml(text)
        return parse_toml(text) if language == "TOML" else parse_json(text)
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"

    if _CODE_FENCE.search(text):
        hint = "It has a Markdown code fence: remove the lines with ```, and any text outside them."
    else:
        hint = "Correct that line."
    raise InvalidConfigError(f"{path or 'The text'} is not valid {language}: {problem}.", hint)


def _client_by_path(absolute_path: str) -> Editor | None:
    for ending, client in _CLIENT_BY_PATH.items():
        if re.fullmatch(f".*/(?:{ending})", absolute_path):
            return client
    return None


def _client_by_keys(table: _ServerTable) -> Editor | None:
    for server in table.servers:
        if nested_transport(server.node):
            return Editor.CLINE
        command = server.node.get("command")
        if command and command.items and _text_at(server.node, "type") == "local":
            return Editor.OPENCODE
        for member in server.node.members:
            if member.key in _CLIENT_BY_KEY:
                return _CLIENT_BY_KEY[member.key]
    return None


def _workspace_of_file(file: Path) -> str | None:
    """Return the project folder that a file belongs to, or None if it holds the user's settings for all projects."""
    if file.parent.name in _PROJECT_FOLDERS:
        project = file.parent.parent
        return None if project == Path.home() else str(project)
    if _USER_LEVEL_FILE.fullmatch(str(file)):
        return None
    return str(file.parent)


def _is_project_file(path: Path) -> bool:
    file = Path(os.path.abspath(path))
    has_such_a_name = file.parent.name in _PROJECT_FOLDERS or file.name in _PROJECT_FILES
    return has_such_a_name and _workspace_of_file(file) is not None


def _top_levels(root: Node) -> list[Node]:
    """Return the root, and its `mcp` if any. VS Code's settings have under `mcp` what its mcp.json has at the top."""
    nested = root.get("mcp")
    return [root, nested] if nested else [root]


def _top_level_members(root: Node) -> list[Member]:
    return [member for node in _top_levels(root) for member in node.members]


def _find_tables(root: Node, default_name: str, workspace: str | None) -> list[_ServerTable]:
    tables = []
    for member in _top_level_members(root):
        if member.key in _CLIENT_BY_TABLE and not _is_server(member.node):
            client = _CLIENT_BY_TABLE[member.key] if member.node.kind == "object" else None
            servers = _named_children(member.node)
            # opencode 2 has its servers under `mcp.servers`, as VS Code's settings do, but calls their types otherwise.
            has_its_types = any(_text_at(server.node, "type") in ("local", "remote") for server in servers)
            if has_its_types and any(member is each for each in root.members_of("mcp")):
                client = Editor.OPENCODE
            tables.append(_ServerTable(servers, client, workspace))
    # opencode 1 has them directly under `mcp`, where other clients have settings.
    opencode_servers = [_NamedServer(each.key, each.node) for each in root.members_of("mcp") if _is_server(each.node)]
    if opencode_servers:
        tables.append(_ServerTable(opencode_servers, Editor.OPENCODE, workspace))
    for project in root.members_of("projects"):
        project_servers = project.node.get("mcpServers")
        if project_servers:
            tables.append(_ServerTable(_named_children(project_servers), Editor.CLAUDE_CODE, project.key))
    if tables:
        return tables

    # People also copy out just one server, or just the inside of a table.
    if _is_server(root):
        servers = [_NamedServer(_text_at(root, "name") or default_name, root)]
    else:
        servers = [child for child in _named_children(root) if _is_entry(child.node)]
    return [_ServerTable(servers, None, workspace)]


def nested_transport(entry: Node) -> Node | None:
    """Return the `transport` object in which Cline has an entry's command or URL, if the entry has that form."""
    transport = entry.get("transport")
    has_its_own = entry.get("command") or entry.get("url")
    if transport and not has_its_own and _text_at(transport, "command") + _text_at(transport, "url"):
        return transport
    return None


def _is_server(node: Node) -> bool:
    for key in _SERVER_KEYS:
        value = node.get(key)
        if value is None:
            continue
        # A server can itself be called "url" or "command". The node is then a table with that server in it.
        is_server_with_that_name = key != "extra_args" and value.kind == "object" and _is_server(value)
        if not is_server_with_that_name:
            return True
    return False


def _is_entry(node: Node) -> bool:
    """Unlike `_is_server`, this takes Cline's nested form too, which looks like a table with a server "transport"."""
    return _is_server(node) or nested_transport(node) is not None


def _named_children(node: Node) -> list[_NamedServer]:
    """Return the members of an object by their keys, or the items of a list by their own `name`."""
    children = [_NamedServer(member.key, member.node) for member in node.members]
    for number, item in enumerate(node.items, 1):
        children.append(_NamedServer(_text_at(item, "name") or f"server-{number}", item))
    return children


def _entries_of_table(table: _ServerTable, known_client: Editor | None, source: ConfigSource) -> list[ConfigEntry]:
    table_client = known_client or table.client or _client_by_keys(table)
    last_with_name = {server.name: server for server in table.servers}

    entries = []
    for server in table.servers:
        client = table_client
        if client is None and (server.node.get("extra_args") or server.node.get("box")):
            client = Editor.LANGBOT
        is_shadowed = last_with_name[server.name] is not server
        entries.append(ConfigEntry(server.name, server.node, client, table.workspace, is_shadowed, source))
    return entries


def _input_defaults(root: Node) -> dict[str, str]:
    defaults = {}
    for node in _top_levels(root):
        inputs = node.get("inputs")
        if inputs is None:
            continue
        for item in inputs.items:
            if item.get("default"):
                defaults[_text_at(item, "id")] = _text_at(item, "default")
    return defaults


def _text_at(node: Node, key: str) -> str:
    """Return the value of a key if it is text, and otherwise the empty string."""
    found = node.get(key)
    return found.scalar if found and isinstance(found.scalar, str) else ""
