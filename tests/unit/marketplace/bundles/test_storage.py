"""Storing, downloading, collecting and backing up bundles."""

import asyncio
import errno
import gzip
import hashlib
import io
import os
import socket
import tempfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import trustme

from boxd.backup import swapping
from boxd.backup.unpacking import unpack
from boxd.backup.writing import write_backup
from boxd.errors import (
    DamagedError,
    DiskFullError,
    ForbiddenError,
    InstallFailedError,
    InvalidRequestError,
    MessageTooLargeError,
    NotFoundError,
)
from boxd.gate import upstream
from boxd.marketplace.bundles import storage as bundles_module
from boxd.model.config import MEGABYTE
from tests.support import mocks
from tests.support.bundles import bundle, in_pieces, manifest, zipped
from tests.support.rig import open_rig

pytestmark = pytest.mark.anyio

CONTENT = bundle()
DIGEST = hashlib.sha256(CONTENT).hexdigest()
LIMITS = {"limits": {"max_project_mb": 1}}


@pytest.fixture
def anyio_backend():
    """Real sockets need real time."""
    return "asyncio"


@pytest.fixture
async def rig(tmp_path):
    async with open_rig(tmp_path, LIMITS) as rig:
        yield rig


@pytest.fixture
def bundles(rig):
    return rig.services.bundles


@pytest.fixture
def stored(tmp_path):
    return lambda: sorted(path.name for path in tmp_path.glob("state/bundles/*"))


async def test_a_bundle_is_stored_once_under_its_digest(bundles, stored):
    assert await asyncio.gather(bundles.add(in_pieces(CONTENT)), bundles.add(in_pieces(CONTENT))) == [DIGEST] * 2
    assert stored() == [DIGEST]
    assert (await bundles.entry(DIGEST)).options[0].sha256 == DIGEST
    with pytest.raises(NotFoundError):
        await bundles.entry("0" * 64)
    with pytest.raises(InvalidRequestError):
        await bundles.entry(f"../bundles/{DIGEST}")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", InvalidRequestError),
        (zipped(("notes/manifest.json", "{}")), InvalidRequestError),
        (bytes(MEGABYTE + 1), MessageTooLargeError),
    ],
    ids=["empty", "no manifest", "large"],
)
async def test_a_refusal_leaves_nothing(bundles, stored, content, error):
    with pytest.raises(error):
        await bundles.add(in_pieces(content))
    assert stored() == []


async def test_a_hang_up_leaves_nothing_and_gc_spares_an_upload(bundles, stored):
    has_begun = asyncio.Event()

    async def stalling():
        yield CONTENT[:10]
        has_begun.set()
        await asyncio.Future()

    upload = asyncio.create_task(bundles.add(stalling()))
    await has_begun.wait()
    await bundles.collect()
    assert len(stored()) == 1
    upload.cancel()
    await asyncio.wait([upload])
    assert stored() == []


async def test_a_full_disk_leaves_nothing(bundles, stored, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(bundles_module, "sync_tree", fail)
    with pytest.raises(DiskFullError):
        await bundles.add(in_pieces(CONTENT))
    assert stored() == []


async def test_gc_removes_only_what_is_old_and_has_no_server(rig, bundles, stored, tmp_path):
    saved, unused, new = [await bundles.add(in_pieces(bundle(manifest(name=name)))) for name in "abc"]
    await rig.save("notes", box={"bundle": saved})
    (tmp_path / "state/bundles/draft-of-a-crash").mkdir()
    for digest in (saved, unused):
        os.utime(tmp_path / "state/bundles" / digest, (0, 0))

    assert await bundles.collect() == 1
    assert stored() == sorted([saved, new])


def back_up(tmp_path):
    backup = io.BytesIO()
    with tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
        report = write_backup(tmp_path / "state", None, backup, Path(scratch))
    return backup.getvalue(), report.omissions.left_out


def restore(backup, state):
    with swapping.draft_directory(state) as draft:
        unpack(io.BytesIO(backup), "the backup", draft)
        swapping.decide(draft)
    swapping.finish_restore(state)


async def test_a_backup_brings_back_the_bundles_in_use(rig, bundles, tmp_path):
    await bundles.add(in_pieces(bundle(manifest(name="unused"))))
    await rig.save("notes", box={"bundle": await bundles.add(in_pieces(CONTENT))})
    backup, _ = back_up(tmp_path)

    restore(backup, tmp_path / "new")
    assert os.listdir(tmp_path / "new/bundles") == [DIGEST]
    assert (tmp_path / "new/bundles" / DIGEST / "files/server/main.py").exists()

    forged = gzip.compress(gzip.decompress(backup).replace(CONTENT, CONTENT[::-1]))
    with pytest.raises(DamagedError, match="another SHA-256"):
        restore(forged, tmp_path / "forged")


async def test_a_damaged_bundle_spoils_no_backup_and_can_be_mended(rig, bundles, tmp_path):
    await rig.save("notes", box={"bundle": await bundles.add(in_pieces(CONTENT))})
    (tmp_path / "state/bundles" / DIGEST / "archive.mcpb").write_bytes(CONTENT[:-1])

    backup, left_out = back_up(tmp_path)
    assert [DIGEST in line for line in left_out] == [True]
    restore(backup, tmp_path / "new")
    assert (tmp_path / "new/boxd.db").exists()

    await bundles.add(in_pieces(CONTENT))
    assert back_up(tmp_path)[1] == []


class Releases(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        location = self.path if self.path == "/loop" else self.path.partition("?to=")[2]
        self.send_response({"/missing": 404}.get(self.path, 302 if location else 200))
        if location:
            self.send_header("Location", location)
        if self.path == "/short":
            self.send_header("Content-Length", "9999")
        self.end_headers()
        if self.path == "/silent":
            self.rfile.read()
        self.wfile.write(bytes(2 * MEGABYTE) if self.path == "/large" else CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
async def site(rig, tmp_path, monkeypatch):
    """A site that the made-up public address of files.example.com leads to. No connection leaves the machine."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    names = {"files.example.com": "93.184.216.34", "other.example.com": "93.184.216.34"}
    names |= {"inside.example.com": "10.0.0.5", "metadata.example.com": "169.254.169.254", "localhost": "127.0.0.1"}
    open_connection = upstream._open_connection

    def resolve(host, *_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (names.get(host, host), 0))]

    async def connect_to_the_site(target, port, proxy):
        site.connected_to.append(target)
        return await open_connection("127.0.0.1", site.port, proxy)

    with mocks.serving(Releases, "127.0.0.1", authority.issue_cert("files.example.com", "inside.example.com")) as site:
        site.connected_to = []
        site.config = LIMITS | {"install": {"ca_file": str(tmp_path / "ca.pem")}}
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(upstream, "_open_connection", connect_to_the_site)
        await rig.reload(**site.config)
        yield site


async def test_a_download_follows_redirects_and_is_made_once(bundles, site):
    for _ in range(2):
        assert await bundles.download("https://files.example.com/a?to=/b", DIGEST.upper()) == DIGEST
    assert site.seen == ["/a?to=/b", "/b"]


@pytest.mark.parametrize("start", ["", "https://files.example.com/a?to="])
@pytest.mark.parametrize(
    "url",
    [
        "http://files.example.com/b",
        "https://inside.example.com/b",
        "https://metadata.example.com/b",
        "https://localhost/b",
        "https://0x7f000001/b",
        "https://[::1]/b",
    ],
)
async def test_only_public_addresses_with_tls_are_asked(bundles, site, start, url):
    with pytest.raises(ForbiddenError):
        await bundles.download(start + url, DIGEST)
    assert site.connected_to == (["93.184.216.34"] if start else [])


async def test_the_registrys_own_origin_may_be_private(rig, bundles, site):
    await rig.reload(**site.config, registry={"url": "https://inside.example.com/registry"})
    with pytest.raises(ForbiddenError):
        await bundles.download("https://inside.example.com:8443/b", DIGEST)
    assert await bundles.download("https://inside.example.com/b", DIGEST) == DIGEST


@pytest.mark.parametrize(
    ("url", "digest", "error", "problem"),
    [
        ("https://files.example.com/b", None, InvalidRequestError, "no valid SHA-256"),
        ("https://files.example.com/b", "0" * 64, InstallFailedError, "its entry says"),
        ("https://files.example.com/missing", DIGEST, InstallFailedError, "HTTP 404"),
        ("https://files.example.com/loop", DIGEST, InstallFailedError, "too often"),
        ("https://files.example.com/short", DIGEST, InstallFailedError, "not complete"),
        ("https://files.example.com/large", DIGEST, MessageTooLargeError, "1 MB"),
        ("https://other.example.com/b", DIGEST, InstallFailedError, "certificate"),
        ("file:///srv/a.mcpb", DIGEST, InstallFailedError, "https://"),
    ],
)
async def test_a_failed_download_says_why_and_leaves_nothing(bundles, site, stored, url, digest, error, problem):
    with pytest.raises(error, match=problem):
        await bundles.download(url, digest)
    assert stored() == []


async def test_a_download_has_a_time_limit(bundles, site, stored, monkeypatch):
    monkeypatch.setattr(bundles_module, "DOWNLOAD_TIMEOUT_SEC", 0.1)
    with pytest.raises(InstallFailedError, match="took more than"):
        await bundles.download("https://files.example.com/silent", DIGEST)
    assert stored() == []
