"""The shapes of the files in a server's kept HOME."""

from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.backends import FileKind


class FileJson(TypedDict):
    """A file, a directory or another entry in a kept HOME. The server chose its name, so treat that as untrusted."""

    path: Annotated[str, about("Its path from the top of the HOME, which itself is `.`.")]
    kind: Annotated[FileKind, about("What it is. Only a `file` can be read.")]
    size: Annotated[int, about("A file's length in bytes. It is 0 for the other kinds.")]
    modified_at: Annotated[float, about("When it was last changed, in seconds since 1970.")]
    why_not_listed: NotRequired[Annotated[str, about("Why this directory's entries are left out, if they are.")]]
