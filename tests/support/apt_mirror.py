"""A source of Debian packages that a test runs, each of which holds a few scripts."""

import hashlib

from tests.support.index import Index, tarball


def _archive(members):
    """The `ar` format, which is that of a .deb."""
    content = b"!<arch>\n"
    for name, data in members.items():
        content += f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data
        content += b"\n" if len(data) % 2 else b""
    return content


class AptMirror(Index):
    """It speaks HTTPS as mirror.test, with a CA of its own in `folder`."""

    def __init__(self, folder):
        super().__init__("127.0.0.1", folder, name="mirror.test", tokens=None)
        self.source = f"deb [trusted=yes] {self.url} files/"
        # The entry of a host list that reaches it.
        self.entry = f"{self.host}=127.0.0.1"
        self._list = ""

    def publish_deb(self, name, script="", postinst=""):
        """The package has the program /usr/bin/NAME, which runs `script`."""
        control = f"Package: {name}\nVersion: 999\nArchitecture: all\nMaintainer: Test\nDescription: test\n"
        members = {
            "debian-binary": b"2.0\n",
            "control.tar.gz": tarball({"./control": control, "./postinst": f"#!/bin/sh\n{postinst}\n"}),
            "data.tar.gz": tarball({f"./usr/bin/{name}": f"#!/bin/sh\n{script}\n"}),
        }
        content = _archive(members)
        filename = f"{name.replace('+', 'x')}.deb"
        self.publish_file(name, filename, content)
        digest = hashlib.sha256(content).hexdigest()
        self._list += f"{control}Filename: files/{filename}\nSize: {len(content)}\nSHA256: {digest}\n\n"
        self.publish_file("Packages", "Packages", self._list.encode())
