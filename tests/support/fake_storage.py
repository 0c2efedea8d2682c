"""A backend's storage in memory. A directory is a dict, a file is bytes, and a link is the str of its target."""

import asyncio
import contextlib
import copy
import posixpath
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from boxd import clock
from boxd.backends import HOMES, ArtifactKind, DirectoryEntry, MeasuredSize, Room, Volume, VolumeLoan


class _Writer:
    def __init__(self, directory):
        self._directory = directory

    def keep(self, name, version):
        return False

    def copy_file(self, name, file, size, version):
        self._directory[name] = file.read(size)

    def add_file(self, name, content):
        self._directory[name] = content

    def add_link(self, name, target, version):
        self._directory[name] = target

    @contextlib.contextmanager
    def add_directory(self, name):
        self._directory[name] = {}
        yield _Writer(self._directory[name])


def _find(top, path):
    found = top
    for name in PurePosixPath(path).parts:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _size(entry):
    return sum(map(_size, entry.values())) if isinstance(entry, dict) else len(entry)


class FakeArtifacts:
    def __init__(self):
        self.contents = {}
        self._metadata = {}

    async def put(self, artifact, source):
        top = {}
        await asyncio.to_thread(source.write_to, _Writer(top))
        self.contents[artifact] = top

    async def move(self, source, destination, paths):
        for old_path, new_path in paths.items():
            moved = _find(self.contents[source], old_path)
            if moved is None:
                continue
            if old_path == ".":
                self.contents[source] = {}
            else:
                del _find(self.contents[source], posixpath.dirname(old_path))[posixpath.basename(old_path)]

            *parent_names, name = PurePosixPath(new_path).parts
            parent = self.contents[destination]
            for parent_name in parent_names:
                if not isinstance(parent.get(parent_name), dict):
                    parent[parent_name] = {}
                parent = parent[parent_name]
            parent[name] = moved

    async def publish(self, draft, environment, metadata):
        self.contents[environment] = self.contents.pop(draft)
        self._metadata[environment] = copy.deepcopy(dict(metadata))

    async def flush(self):
        pass

    async def metadata(self, environment):
        return copy.deepcopy(self._metadata.get(environment))

    async def environments(self):
        return {artifact for artifact in self.contents if artifact.kind is ArtifactKind.ENVIRONMENT}

    async def exists(self, artifact):
        return artifact in self.contents

    async def list_directories(self, artifact, paths):
        entries = []
        for path in paths:
            directory = _find(self.contents.get(artifact), path)
            for name, entry in directory.items() if isinstance(directory, dict) else ():
                entry_path = posixpath.normpath(f"{path}/{name}")
                entries.append(DirectoryEntry(entry_path, isinstance(entry, dict), isinstance(entry, str)))
        return entries

    async def read_file(self, artifact, path, max_bytes):
        found = _find(self.contents.get(artifact), path)
        return found[:max_bytes] if isinstance(found, bytes) else None

    async def size(self, artifact):
        return _size(self.contents[artifact])

    async def is_nearly_full(self):
        return False

    async def delete(self, artifact):
        self.contents.pop(artifact, None)
        self._metadata.pop(artifact, None)


@dataclass
class FakeVolume:
    labels: dict
    used_at: float
    files: dict = field(default_factory=dict)

    def describe(self):
        return Volume(self.labels, clock.now() - self.used_at, is_empty=not self.files)


class FakeVolumes:
    def __init__(self):
        self.by_id = {}
        self._set_aside = []

    async def ids(self):
        return list(self.by_id)

    async def describe(self, volume):
        return self.by_id[volume].describe() if volume in self.by_id else None

    async def ensure(self, volume, labels):
        files = self.by_id[volume].files if volume in self.by_id else {}
        self.by_id[volume] = FakeVolume(dict(labels), clock.now(), files)

    @contextlib.asynccontextmanager
    async def lend(self, volume, plan):
        yield VolumeLoan(volume, f"{HOMES}/{volume.name}", plan)

    async def fingerprint(self, volume):
        return hash(repr(self.by_id[volume].files if volume in self.by_id else {}))

    async def set_aside(self, volume):
        if volume in self.by_id:
            self._set_aside.append(self.by_id.pop(volume))

    async def delete_set_aside(self):
        deleted = [volume.describe() for volume in self._set_aside]
        self._set_aside.clear()
        return deleted


class FakeStorage:
    def __init__(self):
        self.artifacts = FakeArtifacts()
        self.volumes = FakeVolumes()
        # A test that sets the size of the disk says in `written` how many bytes each writable place holds.
        self.total_bytes = None
        self.written = {}
        self.measurement_count = 0
        # This is how a daemon that is not root finds the HOMEs on Docker.
        self.is_closed_to_the_daemon = False

    def room(self):
        if self.total_bytes is None:
            return None
        used_bytes = sum(self.written.values())
        return Room(self.total_bytes, self.total_bytes - used_bytes, used_bytes)

    async def measure(self, places, stop_at, *, thorough):
        self.measurement_count += 1
        if self.is_closed_to_the_daemon and not thorough:
            return MeasuredSize(0, is_complete=False)
        return MeasuredSize(sum(self.written.get(content, 0) for content in places.values()))

    def mend(self):
        pass

    async def discard_leftovers(self):
        pass

    async def collect(self):
        pass
