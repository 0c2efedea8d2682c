"""A program that prints the number of pages of the PDF on its stdin. It fails if the PDF is encrypted or damaged.

`media.py` runs it as a separate process, so that a hostile PDF cannot use up the daemon's memory or time.
"""

import io
import resource
import sys

_MAX_MEMORY_BYTES = 512 * 1024 * 1024
# The daemon stops this program sooner than this. The limit ends it if the daemon has died.
_MAX_CPU_SEC = 30


def _lower_limit(kind: int, maximum: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > maximum:
        resource.setrlimit(kind, (maximum, hard))


def main() -> None:
    _lower_limit(resource.RLIMIT_AS, _MAX_MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CPU, _MAX_CPU_SEC)

    from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(sys.stdin.buffer.read()))
    if reader.is_encrypted:
        sys.exit("It is encrypted.")
    print(len(reader.pages))


if __name__ == "__main__":
    main()
