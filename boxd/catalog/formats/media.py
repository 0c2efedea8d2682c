"""Decides which of a result's images, PDFs and audio files a provider accepts.

The decision goes by a file's bytes, and not by the type that the server claims. The bytes come from a server and are
read outside its sandbox, so only pure Python reads them, and no pixel is decoded.
"""

import base64
import io
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

PNG = "image/png"
JPEG = "image/jpeg"
GIF = "image/gif"
WEBP = "image/webp"
PDF = "application/pdf"

# A file of each type starts with bytes that match its pattern.
_SIGNATURES = {
    PNG: rb"\x89PNG\r\n\x1a\n",
    JPEG: rb"\xff\xd8\xff",
    GIF: rb"GIF8[79]a",
    WEBP: rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}
# This matches the block that gives a frame of a GIF its delay, and the first byte of the next block.
_GIF_FRAME = re.compile(rb"(?s)\x21\xf9\x04....\x00[\x21\x2c]")
_GIF_END = b"\0;"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER_BYTES = 2
_JPEG_FIRST_APPLICATION_MARKER = b"\xff\xe0"
_JPEG_LAST_APPLICATION_MARKER = b"\xff\xef"
_RIFF_HEADER_BYTES = 8

_PAGE_COUNTER = Path(__file__).with_name("pdf_pages.py")
# All the files of one result share this time.
_TIME_LIMIT_SEC = 20
# Twenty minutes of MP3 have about 50,000 frames, and a parser reads the header of each.
_MAX_READS = 200_000
_NO_LIMIT = sys.maxsize
_DAMAGED = "it is damaged or incomplete"


class UnacceptableFileError(Exception):
    """A provider would refuse a file. The message is the reason, worded for the model."""


@dataclass(frozen=True)
class ResultLimits:
    """The most that a provider accepts in one result. Sizes are those in the request, where files are in base64."""

    mime_types: tuple[str, ...]
    result_bytes: int
    text_chars: int = _NO_LIMIT
    image_bytes: int = _NO_LIMIT
    # The width and the height of an image must both be within this.
    side_pixels: int = _NO_LIMIT
    files: int = _NO_LIMIT
    # If there are more files than `many_files`, every image must be within `side_pixels_among_many`.
    many_files: int = _NO_LIMIT
    side_pixels_among_many: int = _NO_LIMIT
    accepts_animation: bool = True
    # The pages of all the result's PDFs count together.
    pages: int = _NO_LIMIT
    audio_sec: int = _NO_LIMIT
    # The model is told this about a file that has none of the `mime_types`.
    wrong_type_reason: str = "its content is not of a type that the model takes from a tool"


@dataclass(frozen=True)
class Media:
    """A file that has been examined, and that the provider accepts."""

    mime_type: str
    base64_data: str

    @property
    def data_url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64_data}"


class MediaBudget:
    """Examines the files of one result in turn, and keeps count of how much of the provider's limits they use."""

    def __init__(self, limits: ResultLimits, available_bytes: int) -> None:
        self._limits = limits
        self._bytes_left = available_bytes
        self._file_count = 0
        self._page_count = 0
        self._longest_side = 0
        self._deadline = time.monotonic() + _TIME_LIMIT_SEC

    def admit(self, base64_data: str) -> Media:
        """Examine a file and count it against the limits, or raise UnacceptableFileError.

        A result stays in its conversation, so one bad file would make the provider refuse every later request.
        """
        content = self._decode(base64_data)
        mime_type = _type_from_signature(content) or _check_audio(content, self._limits)
        if mime_type not in self._limits.mime_types:
            raise UnacceptableFileError(self._limits.wrong_type_reason)

        longest_side = self._longest_side
        if mime_type.startswith("image/"):
            side = _check_image(mime_type, content, len(base64_data), self._limits)
            longest_side = max(longest_side, side)
        self._check_file_count(longest_side)
        if mime_type == PDF:
            self._admit_pages(content)

        self._bytes_left -= len(base64_data)
        self._file_count += 1
        self._longest_side = longest_side
        return Media(mime_type, base64.b64encode(content).decode())

    def _decode(self, base64_data: str) -> bytes:
        """Decode a file, unless it can be refused without looking at it."""
        if not self._limits.mime_types:
            raise UnacceptableFileError(self._limits.wrong_type_reason)
        if len(base64_data) > self._bytes_left:
            raise UnacceptableFileError("the result would be too large")
        if time.monotonic() >= self._deadline:
            raise UnacceptableFileError("there was no time left to examine it")

        try:
            return base64.b64decode(base64_data, validate=True)
        except ValueError:
            raise UnacceptableFileError("it is not valid base64") from None

    def _check_file_count(self, longest_side: int) -> None:
        max_files = self._limits.files
        if longest_side > self._limits.side_pixels_among_many:
            max_files = min(max_files, self._limits.many_files)
        if self._file_count >= max_files:
            raise UnacceptableFileError("the result has too many files")

    def _admit_pages(self, pdf: bytes) -> None:
        pages = _count_pages(pdf, timeout_sec=self._deadline - time.monotonic())
        if self._page_count + pages > self._limits.pages:
            raise UnacceptableFileError(f"it has {pages} pages, and a result can have at most {self._limits.pages}")
        self._page_count += pages


class _ReadLimitedFile(io.BytesIO):
    """A file in memory that fails after too many reads. One of millions of empty segments would keep a parser busy."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise OSError("The file has too many segments.")
        return super().read(size)


def _type_from_signature(content: bytes) -> str | None:
    for mime_type, signature in _SIGNATURES.items():
        if re.match(signature, content):
            return mime_type
    return None


def _check_image(mime_type: str, content: bytes, base64_bytes: int, limits: ResultLimits) -> int:
    """Check that an image is whole and within the limits, and return its longer side in pixels."""
    import imagesize

    if base64_bytes > limits.image_bytes:
        max_decoded_bytes = limits.image_bytes * 3 // 4
        raise UnacceptableFileError(f"an image can have at most {max_decoded_bytes} bytes")

    width, height = imagesize.get(_ReadLimitedFile(content), exif_rotation=False)
    if min(width, height) <= 0 or not _is_complete_image(mime_type, content):
        raise UnacceptableFileError(_DAMAGED)

    longer_side = int(max(width, height))
    if longer_side > limits.side_pixels:
        raise UnacceptableFileError(f"it has {width}x{height} pixels, and a side can have at most {limits.side_pixels}")
    if mime_type == GIF and not limits.accepts_animation and len(_GIF_FRAME.findall(content)) > 1:
        raise UnacceptableFileError("it is animated")
    return longer_side


def _check_audio(content: bytes, limits: ResultLimits) -> str:
    """Check that a file is audio and within the limits, and return its MIME type."""
    from tinytag import TinyTag, TinyTagException

    if not any(mime_type.startswith("audio/") for mime_type in limits.mime_types):
        raise UnacceptableFileError(limits.wrong_type_reason)
    try:
        audio = TinyTag.get(file_obj=_ReadLimitedFile(content), tags=False)
    except TinyTagException:
        raise UnacceptableFileError(limits.wrong_type_reason) from None

    if not audio.mime_type or not audio.duration or not audio.samplerate:
        raise UnacceptableFileError(_DAMAGED)
    if audio.duration > limits.audio_sec:
        raise UnacceptableFileError(f"audio can last at most {limits.audio_sec} seconds")

    mime_type, _, _parameters = audio.mime_type.partition(";")
    return mime_type


def _count_pages(pdf: bytes, timeout_sec: float) -> int:
    # A small PDF can keep a parser busy for ever, or unpack to gigabytes, so a separate process reads it.
    try:
        counter = subprocess.run(
            [sys.executable, "-P", _PAGE_COUNTER],
            input=pdf,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=timeout_sec,
        )
    except (subprocess.TimeoutExpired, OSError):
        raise UnacceptableFileError("it could not be examined") from None

    pages = int(counter.stdout) if counter.returncode == 0 else 0
    if not pages:
        raise UnacceptableFileError("it is encrypted or damaged")
    return pages


def _is_complete_image(mime_type: str, content: bytes) -> bool:
    """Return whether an image ends as its format prescribes. One that was read while being written does not."""
    if mime_type == PNG:
        return b"IDAT" in content and _PNG_END in content
    if mime_type == JPEG:
        return content.find(_JPEG_END, _end_of_jpeg_metadata(content)) > 0
    if mime_type == GIF:
        return content.rstrip(b"\0\r\n").endswith(_GIF_END)

    # A WebP image is a RIFF file, whose header ends with the number of bytes that follow it.
    declared_bytes = int.from_bytes(content[4:_RIFF_HEADER_BYTES], "little")
    return len(content) >= _RIFF_HEADER_BYTES + declared_bytes


def _end_of_jpeg_metadata(jpeg: bytes) -> int:
    """Return the offset past a JPEG's application segments. They may hold a thumbnail, with its own end marker."""
    # The file starts with a marker. Each segment is then a marker and a length of two bytes, which counts itself.
    offset = _JPEG_MARKER_BYTES
    while True:
        length_offset = offset + _JPEG_MARKER_BYTES
        marker = jpeg[offset:length_offset]
        if not _JPEG_FIRST_APPLICATION_MARKER <= marker <= _JPEG_LAST_APPLICATION_MARKER:
            return offset
        offset = length_offset + int.from_bytes(jpeg[length_offset : length_offset + 2], "big")
