"""Chooses the `--name` of each entry that `boxd wrap` wraps."""

import itertools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from boxd.cli.editor_files.grants import data_directory
from boxd.cli.run_words import IN_PLACE_OF
from boxd.editors.document import ConfigEntry
from boxd.editors.entry import server_name
from boxd.editors.rewrite import wrapper_words
from boxd.errors import InvalidRequestError


def replacing_server(entry: ConfigEntry) -> str | None:
    """Return the name of the saved server that an entry runs in place of its own command, if it does."""
    match [word.scalar for word in wrapper_words(entry)]:
        case [*_, str(name), marker, "--"] if marker == IN_PLACE_OF:
            return name
    return None


class Labels:
    """The names that the entries of one file get.

    A name picks a log and a kept HOME, so entries of different files must not share one. The first entry that is
    wrapped under a name claims it, and the next gets `NAME-2`. A claim outlasts `unwrap`, so an entry that is wrapped
    again finds its HOME again.

    A claim is a file of that name. It holds its owner as JSON: the editor's file, the project and the entry's name.
    """

    def __init__(self, file: Path) -> None:
        self._file = os.path.realpath(file)
        # No server's name starts with a dot, so this is no server's data directory.
        self._claims = data_directory() / ".names"
        # The owner of each name that was chosen in this run.
        self._chosen: dict[str, str] = {}

    def choose(self, name: str, entry: ConfigEntry, is_free: Callable[[str], bool] = lambda label: True) -> str:
        """Return `name`, or a numbered form if it is another entry's or is not free. This claims nothing yet."""
        owner = self._identify(entry)
        taken: set[str] = set()
        label = name
        while self._is_anothers(label, owner) or not is_free(label):
            taken.add(label)
            label = server_name(name, taken)
        self._chosen[label] = owner
        return label

    def release(self, entry: ConfigEntry) -> None:
        """Forget the names that `choose` gave an entry."""
        owner = self._identify(entry)
        self._chosen = {label: each for label, each in self._chosen.items() if each != owner}

    def claim(self, labels: Iterable[str]) -> None:
        """Record the owners of names that `choose` gave."""
        try:
            for label in labels:
                os.makedirs(self._claims, 0o700, exist_ok=True)
                (self._claims / label).write_text(self._chosen[label])
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot write in {self._claims}: {error.strerror}.", "Make it writable, and run this again."
            ) from None

    def reclaim_if_moved(self, entry: ConfigEntry) -> None:
        """Give a wrapped entry the claim on its name, if the file that had the claim is gone."""
        words = [word.scalar for word in wrapper_words(entry)]
        label = replacing_server(entry) or dict(itertools.pairwise(words)).get("--name")
        # The label becomes part of a path, so it must be a valid name.
        if not isinstance(label, str) or label != server_name(label, set()):
            return

        owner = self._read_owner(label)
        if not owner:
            return
        owners_file = json.loads(owner)[0]
        if not os.path.exists(owners_file):
            self._chosen[label] = self._identify(entry)
            self.claim([label])

    def _is_anothers(self, label: str, owner: str) -> bool:
        return self._chosen.get(label, owner) != owner or self._read_owner(label) not in (None, owner)

    def _identify(self, entry: ConfigEntry) -> str:
        return json.dumps([self._file, entry.project, entry.name])

    def _read_owner(self, label: str) -> str | None:
        try:
            return (self._claims / label).read_text()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot read {self._claims}: {error.strerror}.", "Make it readable, and run this again."
            ) from None
