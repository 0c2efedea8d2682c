"""An image registry on loopback, from which the engine can pull."""

import contextlib
import gzip
import hashlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.harness import engine
from tests.support.index import tarball

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry(ThreadingHTTPServer):
    """Serves the newest image that was published, as `name`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RegistryHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.name = f"{self.address}/tiny"
        self.paths = {"/v2/": b"{}"}
        self.ids = []
        # Clear it to hold back the content of images.
        self.flowing = threading.Event()
        self.flowing.set()

    def publish(self, architecture=None, *, tag="latest", files=None, entrypoint=None):
        """Return the id of a new image, with `files` and one more. By default it has the engine's architecture."""
        with contextlib.closing(engine()) as client:
            architecture = architecture or client.version()["Arch"]
        layer = tarball({"file": secrets.token_hex(), **(files or {})})
        start = {"Entrypoint": entrypoint} if entrypoint else {"Cmd": ["/file"]}
        rootfs = {"type": "layers", "diff_ids": [digest(gzip.decompress(layer))]}
        settings = {"architecture": architecture, "os": "linux", "config": start, "rootfs": rootfs}
        config = json.dumps(settings).encode()
        parts = {
            "config": self._add_blob("container.image.v1+json", config),
            "layers": [self._add_blob("image.rootfs.diff.tar.gzip", layer)],
        }
        manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
        self.paths |= {f"/v2/tiny/manifests/{reference}": manifest for reference in (tag, digest(manifest))}
        self.ids.append(digest(config))
        return digest(config)

    def digest_of(self, tag):
        return digest(self.paths[f"/v2/tiny/manifests/{tag}"])

    def pulled_id(self):
        """The id of the image that the engine has under its name."""
        with contextlib.closing(engine()) as client:
            return client.images.get(self.name).id

    def _add_blob(self, kind, content):
        self.paths[f"/v2/tiny/blobs/{digest(content)}"] = content
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(content), "digest": digest(content)}


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "blobs" in self.path:
            self.server.flowing.wait()
        body = self.server.paths.get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", MANIFEST)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@contextlib.contextmanager
def running_registry():
    with Registry() as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        yield registry
        registry.flowing.set()
        registry.shutdown()
