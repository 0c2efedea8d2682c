"""The backends, which make sandboxes, and the protocol through which the rest of boxd uses them.

    protocol.py   what a backend, its sessions and their processes must do
    storage.py    how files reach a backend: artifacts and volumes
    egress.py     what a backend gets from a session's gate
    streams.py    the byte streams that the protocol speaks of
    registry.py   the list of backends, and the choice among them
    local/        the parts that the backends on the daemon's own machine share
    docker/, bubblewrap/

To add a backend, implement `Backend` in a package of its own, add it to the registry, and run tests/contract on it.
"""

from boxd.backends.egress import Egress, EgressRoutes, Endpoint
from boxd.backends.protocol import (
    HOMES,
    TREES,
    Backend,
    Exit,
    ExitReason,
    Health,
    Image,
    Images,
    Launch,
    LimitsHit,
    Process,
    Report,
    Session,
    SessionFiles,
    Tree,
    Usage,
    Workspace,
)
from boxd.backends.storage import (
    ArtifactId,
    ArtifactKind,
    Artifacts,
    DirectoryEntry,
    DirectoryWriter,
    FileKind,
    FileSource,
    Layer,
    MeasuredSize,
    Room,
    Storage,
    Volume,
    VolumeEntry,
    VolumeId,
    VolumeLoan,
    Volumes,
    WritablePlaces,
    volume_group,
)
from boxd.backends.streams import ByteReader, ByteStream, ByteWriter, OwnedStream

__all__ = [
    "HOMES",
    "TREES",
    "ArtifactId",
    "ArtifactKind",
    "Artifacts",
    "Backend",
    "ByteReader",
    "ByteStream",
    "ByteWriter",
    "DirectoryEntry",
    "DirectoryWriter",
    "Egress",
    "EgressRoutes",
    "Endpoint",
    "Exit",
    "ExitReason",
    "FileKind",
    "FileSource",
    "Health",
    "Image",
    "Images",
    "Launch",
    "Layer",
    "LimitsHit",
    "MeasuredSize",
    "OwnedStream",
    "Process",
    "Report",
    "Room",
    "Session",
    "SessionFiles",
    "Storage",
    "Tree",
    "Usage",
    "Volume",
    "VolumeEntry",
    "VolumeId",
    "VolumeLoan",
    "Volumes",
    "Workspace",
    "WritablePlaces",
    "volume_group",
]
