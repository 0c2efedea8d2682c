"""A source of files whose content the daemon has in memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from boxd.backends.storage import DirectoryWriter


@dataclass(frozen=True)
class InlineFiles:
    """Files, links and directories by their relative paths. The directories above them are made too."""

    # The content may hold a login.
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    links: Mapping[str, str] = field(default_factory=dict)
    directories: Collection[str] = ()

    def write_to(self, directory: DirectoryWriter) -> None:
        """Add them all to the top directory of an artifact."""
        top = _InlineDirectory()
        for path in map(PurePosixPath, self.directories):
            top.descend(path)
        for name, content in self.files.items():
            path = PurePosixPath(name)
            top.descend(path.parent).files[path.name] = content
        for name, target in self.links.items():
            path = PurePosixPath(name)
            top.descend(path.parent).links[path.name] = target
        top.write_to(directory)


@dataclass
class _InlineDirectory:
    """The content of one directory, by name."""

    files: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    directories: dict[str, "_InlineDirectory"] = field(default_factory=dict)

    def descend(self, path: PurePosixPath) -> "_InlineDirectory":
        """Return the directory at a path below this one, and add it if it is new."""
        directory = self
        for name in path.parts:
            directory = directory.directories.setdefault(name, _InlineDirectory())
        return directory

    def write_to(self, writer: DirectoryWriter) -> None:
        for name, content in self.files.items():
            writer.add_file(name, content)
        for name, target in self.links.items():
            writer.add_link(name, target, None)
        for name, directory in self.directories.items():
            with writer.add_directory(name) as inner_writer:
                directory.write_to(inner_writer)
