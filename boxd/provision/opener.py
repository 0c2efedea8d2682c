"""Gives a server that logs in by itself a stand-in for its user's browser, which only prints the address.

Without one, some servers never say where to log in, and others crash. Only a server with `box.ports` gets it, since
others may read BROWSER as a setting of their own.
"""

from dataclasses import replace

from boxd.backends import TREES, ArtifactId, ArtifactKind, Artifacts, DirectoryWriter, Image, Layer, Tree
from boxd.provision.browser import add_script
from boxd.shipped import shipped

# All servers share this artifact, which lasts until the daemon stops.
_FILES = ArtifactId(ArtifactKind.TEMPORARY, "opener")
_DIRECTORY = f"{TREES}/opener"
# BROWSER names the first, since xdg-open ignores a value that has its own name in it.
_COMMANDS = ("show-address", "xdg-open", "sensible-browser", "x-www-browser", "www-browser")


class OpenerFiles:
    """Gives images the tree and the variables that lead to the script images/opener."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._is_stored = False

    async def add_to(self, image: Image) -> Image:
        """Return the same image with those. Its id stays, since they change nothing that an install makes."""
        if not (self._is_stored and await self._artifacts.exists(_FILES)):
            await self._artifacts.put(_FILES, _OpenerSource())
            self._is_stored = True
        return replace(
            image,
            path=f"{_DIRECTORY}:{image.path}",
            env={**image.env, "BROWSER": f"{_DIRECTORY}/{_COMMANDS[0]}"},
            trees=(*image.trees, Tree(_DIRECTORY, (Layer(_FILES),))),
        )


class _OpenerSource:
    """A `FileSource` with the script under each name by which programs call a browser."""

    def write_to(self, directory: DirectoryWriter) -> None:
        script = (shipped("images") / "opener").read_text()
        for command in _COMMANDS:
            add_script(directory, command, script)
