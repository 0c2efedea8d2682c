"""The names that the parts of boxd share for bundles: their digests, and their places in the state and in a spec."""

import re
from typing import Annotated

from pydantic import AfterValidator

# What a spec writes for the bundle's folder and for the server's HOME. Both become the real paths when it starts.
BUNDLE_PATH = "/boxd/bundle"
HOME_PATH = "/boxd/home"

# The state's directory of bundles has one folder for each, which is named by its digest and holds these two.
BUNDLES = "bundles"
ARCHIVE = "archive.mcpb"
FILES = "files"

MANIFEST = "manifest.json"
DIGEST = re.compile(r"[0-9a-f]{64}")


def _check_digest(text: str) -> str:
    if not DIGEST.fullmatch(text.lower()):
        raise ValueError("must be a bundle's SHA-256, and not a path; `boxd bundle FILE` stores one and prints that")
    return text.lower()


BundleDigest = Annotated[str, AfterValidator(_check_digest)]
