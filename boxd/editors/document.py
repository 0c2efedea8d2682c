"""Finds the servers in a client's config file, and tells which client's it is."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from boxd.editors.syntax import Node, parse_json, parse_toml
from boxd.errors import InvalidConfigError
from boxd.model.config import MEGABYTE

MAX_FILE_MB = 16
MAX_ENTRIES = 1000


class Editor(StrEnum):
    CLAUDE_DESKTOP = "claude-desktop"
    CLAUDE_CODE = "claude-code"
    CURSOR = "cursor"
    VSCODE = "vscode"
    WINDSURF = "windsurf"
    CLINE = "cline"
    ZED = "zed"
    CODEX = "codex"
    GEMINI = "gemini"
    LANGBOT = "langbot"


_BY_PATH = {
    r"claude_desktop_config.*": Editor.CLAUDE_DESKTOP,
    r"\.mcp\.json|\.claude\.json": Editor.CLAUDE_CODE,
    r"\.cursor/[^/]+": Editor.CURSOR,
    r"\.codeium/.+": Editor.WINDSURF,
    r"(cline_)?mcp_settings\.json|\.roo/[^/]+": Editor.CLINE,
    r"\.gemini/[^/]+": Editor.GEMINI,
}
_BY_TABLE = {"servers": Editor.VSCODE, "context_servers": Editor.ZED, "mcp_servers": Editor.CODEX, "mcpServers": None}
_BY_KEY = {
    **dict.fromkeys(("autoApprove", "alwaysAllow", "transportType"), Editor.CLINE),
    **dict.fromkeys(("trust", "includeTools", "excludeTools", "httpUrl"), Editor.GEMINI),
}
_SERVER_KEYS = ("command", "url", "serverUrl", "httpUrl", "extra_args", "box")
_LIKE_A_TABLE = re.compile(r"(?i)(.*\.)?mcp([._-]?servers?)?")
_PROJECT_FOLDERS = (".vscode", ".cursor", ".gemini", ".codex", ".roo", ".zed")
_USER_LEVEL = re.compile(
    r"(?i).*(/\.config/.*|/\.codeium/.*|/\.claude\.json|claude_desktop_config.*|mcp_settings\.json)"
)


@dataclass
class Source:
    """The file that entries come from, and the way to their client's other files."""

    root: Node
    # Pasted text must get nothing from this machine's files.
    is_pasted: bool
    _others: dict[Path, Node | None] = field(default_factory=dict)

    def other_file(self, path: Path) -> Node | None:
        """A JSON file, or None if there is none."""
        if self.is_pasted:
            return None
        if path not in self._others:
            try:
                self._others[path] = parse_json(read_text(path)) if os.path.isfile(path) else None
            except (ValueError, RecursionError) as error:
                raise InvalidConfigError(
                    f"{path} may switch it off, and is not valid JSON: {error}.", "Correct that file."
                ) from None
        return self._others[path]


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
    source: Source

    @property
    def project(self) -> str | None:
        """The folder that it is listed under, in a file that has the servers of several projects."""
        projects = self.source.root.get("projects")
        for project in projects.members if projects else ():
            servers = project.node.get("mcpServers")
            if servers and servers.start <= self.node.start < servers.end:
                return project.key
        return None

    @property
    def is_spec(self) -> bool:
        """Whether it is in boxd's own form, as `boxd export --specs` writes it."""
        return self.node.get("box") is not None

    @property
    def file_sandboxes(self) -> list[Node]:
        """VS Code's rules for all servers of the file. Gemini CLI has a switch of the same name, which is no object."""
        found = [
            member.node for parent in _parents(self.source.root) for member in parent.members if member.key == "sandbox"
        ]
        return [node for node in found if node.kind == "object"]


@dataclass(frozen=True)
class Document:
    """A client's file, and the servers in it."""

    text: str
    is_toml: bool
    root: Node
    entries: list[ConfigEntry]
    # VS Code's defaults for ${input:ID}.
    input_defaults: dict[str, str]


def read_text(path: Path) -> str:
    """With its BOM and its line ends, so that it can be written back as it was. `-` is stdin."""
    try:
        with open(0 if str(path) == "-" else path, "rb") as file:
            content = file.read(MAX_FILE_MB * MEGABYTE + 1)
        if len(content) > MAX_FILE_MB * MEGABYTE:
            raise InvalidConfigError(
                f"{path} is larger than {MAX_FILE_MB} MB.", "Copy its servers into a file of their own."
            )
        if "\0" not in (text := content.decode()):
            return text
    except UnicodeDecodeError:
        pass
    except OSError as error:
        raise InvalidConfigError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    raise InvalidConfigError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")


def parse_document(
    text: str, path: Path | None, client: Editor | None = None, workspace: str | None = None
) -> Document:
    """Without `path` it is pasted text, which has no folder."""
    called, suffix = (path, path.suffix) if path else ("The text", "")
    is_toml = suffix == ".toml" or bool(re.search(r"^[ \t\ufeff]*\[[ \t]*mcp_servers\b", text, re.MULTILINE))
    try:
        root = parse_toml(text) if is_toml else parse_json(text)
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        hint = "YAML is not read: convert it to JSON." if suffix in (".yaml", ".yml") else "Correct that line."
        if re.search(r"^[ \t\ufeff]*```", text, re.MULTILINE):
            hint = "It has a Markdown code fence: remove the lines with ```, and any text outside them."
        raise InvalidConfigError(f"{called} is not valid {'TOML' if is_toml else 'JSON'}: {problem}.", hint) from None
    if path:
        place = os.path.abspath(path)
        client = client or next((each for end, each in _BY_PATH.items() if re.fullmatch(f".*/(?:{end})", place)), None)
        workspace = workspace or _workspace(Path(place))
    entries = []
    source = Source(root, is_pasted=path is None)
    for table, by_table, folder in _tables(root, path.stem if path and str(path) != "-" else "server", workspace):
        keys = (member.key for _, node in table for member in node.members)
        owner = client or by_table or next(filter(None, map(_BY_KEY.get, keys)), None)
        last = dict(table)
        for name, node in table:
            its_own = Editor.LANGBOT if node.get("extra_args") or node.get("box") else None
            entries.append(ConfigEntry(name, node, owner or its_own, folder, last[name] is not node, source))
    if len(entries) > MAX_ENTRIES:
        raise InvalidConfigError(f"{called} has more than {MAX_ENTRIES} servers.", "Split it.")
    inputs = [item for parent in _parents(root) if (found := parent.get("inputs")) for item in found.items]
    defaults = {_text(item, "id"): _text(item, "default") for item in inputs if item.get("default")}
    return Document(text, is_toml, root, entries, defaults)


def unrecognised_servers(document: Document) -> list[str]:
    """The names of what seem to be local servers, but stand where no client that boxd knows has its own."""
    known = {id(entry.node) for entry in document.entries}
    names = []
    tables = [document.root]
    while tables:
        for member in tables.pop().members:
            if id(member.node) in known:
                continue
            tables.append(member.node)
            if _LIKE_A_TABLE.fullmatch(member.key):
                others = [each for each in member.node.members if id(each.node) not in known]
                names += [each.key for each in others if each.node.get("command") or each.node.get("cmd")]
    return names


def _parents(root: Node) -> list[Node]:
    """VS Code's settings have under `mcp` what its mcp.json has at the top."""
    return list(filter(None, (root, root.get("mcp"))))


Table = list[tuple[str, Node]]


def _tables(root: Node, lone_name: str, workspace: str | None) -> Iterator[tuple[Table, Editor | None, str | None]]:
    def is_server(node: Node) -> bool:
        # A server can itself be called "url" or "command".
        found = [(key, value) for key in _SERVER_KEYS if (value := node.get(key))]
        return any(key == "extra_args" or value.kind != "object" or not is_server(value) for key, value in found)

    def named(node: Node) -> Table:
        listed = [(_text(item, "name") or f"server-{number}", item) for number, item in enumerate(node.items, 1)]
        return listed + [(member.key, member.node) for member in node.members]

    tables = [
        (named(member.node), _BY_TABLE[member.key] if member.node.kind == "object" else None, workspace)
        for parent in _parents(root)
        for member in parent.members
        if member.key in _BY_TABLE and not is_server(member.node)
    ]
    for project in projects.members if (projects := root.get("projects")) else ():
        if servers := project.node.get("mcpServers"):
            tables.append((named(servers), Editor.CLAUDE_CODE, project.key))
    if tables:
        yield from tables
    elif is_server(root):
        yield [(_text(root, "name") or lone_name, root)], None, workspace
    else:
        yield [(name, node) for name, node in named(root) if is_server(node)], None, workspace


def _text(node: Node, key: str) -> str:
    found = node.get(key)
    return found.scalar if found and isinstance(found.scalar, str) else ""


def _workspace(file: Path) -> str | None:
    if file.parent.name in _PROJECT_FOLDERS:
        return None if file.parents[1] == Path.home() else str(file.parents[1])
    return None if _USER_LEVEL.fullmatch(str(file)) else str(file.parent)
