"""Tells from what a server said that it lacks a browser, a program or a shared library, and what would bring that."""

import re

from boxd.diagnostics import BoxKey, Fix, Notice, NoticeCode, SetOption
from boxd.policy.plan import Plan

_LACKS_A_BROWSER = re.compile(
    r"Chromium distribution .{1,30} is not found|Browser .{1,3}chrom[\w-]{1,30}.{1,3} is not installed"
    r"|Executable doesn.{1,2}t exist at \S{1,300}chrom"
    r"|Could not find (?:Google )?(?:Chrome|Chromium)|No Chrome installations found"
)
_LIBRARY = r"(lib[\w+.-]{1,60}?\.so(?:\.\d{1,4})*)"
_LACKS_A_LIBRARY = re.compile(rf"{_LIBRARY}: cannot open shared object file|failed to find (libmagic)")
# In a reply, the text is still JSON, so a quote may have a backslash before it.
_QUOTE = r"""\\?['"`]?"""
_PROGRAM = r"([a-z][a-z0-9+_-]{1,40})"
# With these words, what is missing is surely a program.
_LACKS_A_PROGRAM = re.compile(
    rf"\bspawn(?:Sync)? {_PROGRAM} ENOENT"
    rf"|sh: (?:(?:line )?\d+: )?{_PROGRAM}: (?:command )?not found"
    rf"|env: .{_PROGRAM}.: No such file"
    rf"|exec: {_QUOTE}{_PROGRAM}{_QUOTE}: executable file not found"
)
# The package of each well-known program and library.
_PACKAGES = {
    **{name: name for name in ("pandoc", "ffmpeg", "git", "curl", "wget", "jq", "unzip", "sqlite3", "nmap", "adb")},
    "ffprobe": "ffmpeg",
    "tesseract": "tesseract-ocr",
    "dot": "graphviz",
    "rg": "ripgrep",
    "ps": "procps",
    "ssh": "openssh-client",
    "java": "default-jre-headless",
    "pdftotext": "poppler-utils",
    "pdftoppm": "poppler-utils",
    "pdfinfo": "poppler-utils",
    "pdflatex": "texlive-latex-recommended",
    "xelatex": "texlive-xetex",
    "soffice": "libreoffice",
    "libreoffice": "libreoffice",
    "magick": "imagemagick",
    "exiftool": "libimage-exiftool-perl",
    "gs": "ghostscript",
    "psql": "postgresql-client",
    "libGL.so.1": "libgl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
    "libgobject-2.0.so.0": "libglib2.0-0",
    "libnss3.so": "libnss3",
    "libmagic": "libmagic1",
}
# These words may be about any file, so they count only for a well-known program.
_KNOWN = "(" + "|".join(name for name in _PACKAGES if ".so" not in name) + ")"
_MAY_LACK_A_PROGRAM = re.compile(
    rf"No such file or directory: {_QUOTE}{_KNOWN}\\?['\"]"
    rf"|\bno {_KNOWN} (?:was )?found"
    rf"|(?<![\w./-]){_KNOWN}{_QUOTE} (?:executable |binary |command )?(?:is |was )?not (?:installed|found)",
    re.IGNORECASE,
)
# Every pattern above has one of these words. They are slow, and all that a server prints to stderr comes through here.
_TELLING_WORDS = ("found", "find", "installed", "exist", "such file", "enoent", "shared object")
_VERSIONED_LIBRARY = re.compile(r"(?P<name>.+)\.so\.(?P<version>\d+).*")


def explain_missing_software(text: str, plan: Plan) -> Notice | None:
    """If `text` tells of a browser, a program or a library that the sandbox lacks, return what would add it."""
    lower_text = text.lower()
    if not any(word in lower_text for word in _TELLING_WORDS):
        return None

    if not plan.session.browser and _LACKS_A_BROWSER.search(text):
        fix = SetOption(BoxKey.BROWSER, "true", purpose="To give it one")
        return Notice(NoticeCode.SOFTWARE_MISSING, "The server found no browser.", (fix,))

    found = _LACKS_A_LIBRARY.search(text) or _LACKS_A_PROGRAM.search(text) or _MAY_LACK_A_PROGRAM.search(text)
    if not found:
        return None
    name = found[found.lastindex or 0]
    package = package_for(name)
    if package in plan.session.packages:
        return None
    purpose = "To add it" if package else "To add the Debian package that has it"
    fix = SetOption(BoxKey.PACKAGES, package, purpose=purpose)
    return Notice(NoticeCode.SOFTWARE_MISSING, f"The server found no `{name}`.", (fix,))


def fixes_for_a_missing_command(program: str, output: str, plan: Plan) -> tuple[Fix, ...]:
    """Return the fix for a server that could not be run at all, if the package that it lacks is known.

    The system says the same of a program that is missing and of one that lacks a library, so `output` must tell which.
    """
    found = _LACKS_A_LIBRARY.search(output) or _LACKS_A_PROGRAM.search(output)
    package = package_for(found[found.lastindex or 0] if found else program)
    if package is None or package in plan.session.packages:
        return ()
    return (SetOption(BoxKey.PACKAGES, package, purpose="To add what it lacks"),)


def package_for(name: str) -> str | None:
    """Return the Debian package that has a program or a shared library, or None if its name does not tell."""
    known = _PACKAGES.get(name) or _PACKAGES.get(name.lower())
    library = _VERSIONED_LIBRARY.fullmatch(name)
    if known or not library:
        return known
    # Debian's policy names a library's package after its soname, with a hyphen between two numbers.
    stem = library["name"].lower().replace("_", "-")
    separator = "-" if stem[-1].isdigit() else ""
    return f"{stem}{separator}{library['version']}"
