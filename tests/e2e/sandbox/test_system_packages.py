"""`box.packages` and the compiler. On Docker the packages come from a mirror that the tests run."""

import contextlib
import secrets

import pytest

from boxd.provision.compiler import COMPILER
from tests.support import images
from tests.support.apt_mirror import AptMirror
from tests.support.harness import RefusedError, bubblewrap_only, docker_only, engine, marker
from tests.support.index import build_files

# What a package's own script can see while it is installed.
LOOK_AROUND = """
{ id -u; grep CapEff /proc/self/status; env; cat /proc/self/mountinfo; } > /usr/share/seen
getent hosts elsewhere.test && echo reached elsewhere >> /usr/share/seen
chown 0:50 /usr/share/seen
"""


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    with contextlib.closing(AptMirror(tmp_path_factory.mktemp("mirror"))) as mirror:
        mirror.publish_deb("hello", "echo hello", postinst=LOOK_AROUND)
        mirror.publish_deb("other")
        for name in COMPILER.names:
            mirror.publish_deb(name, "echo compiled")
        yield mirror


@pytest.fixture(scope="module")
def base(mirror):
    """An image with a user and an entry point of its own, whose only source is the mirror."""
    instructions = f"RUN echo '{mirror.source}' > /etc/apt/sources.list\nUSER nobody\nENTRYPOINT [\"python3\"]"
    tag = images.derive(f"boxd-test-apt:{secrets.token_hex(4)}", instructions)
    yield tag
    with contextlib.closing(engine()) as client:
        client.images.remove(tag)


@pytest.fixture
def box(base, mirror):
    return {"image": base, "install_network": [mirror.entry]}


@pytest.fixture
def start(start_daemon, mirror):
    """Starts daemons that trust the mirror, and that remove their images afterwards."""
    daemons = []

    def start():
        daemons.append(start_daemon({"install": {"ca_file": str(mirror.ca_file)}}))
        return daemons[-1]

    yield start
    for daemon in daemons:
        remove_all(daemon)


def remove_all(daemon):
    """Remove the daemon's servers, and return how many images `gc` then removes."""
    daemon.close_peers()
    for server in daemon.request("GET", "/v1/servers")["servers"]:
        daemon.request("DELETE", f"/v1/servers/{server['name']}")
    return daemon.request("POST", "/v1/daemon/gc")["images"]


def refusal(daemon, **box):
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add_probe(**box))
    return error.value


@docker_only
def test_a_package_is_installed_once_and_apart_from_the_server(start, box, mirror):
    daemon = start()
    key = marker()
    data = daemon.project()
    peer = daemon.probe(env={"KEY": key}, mounts=[{"source": str(data)}], packages=["hello"], **box)
    assert peer.value("subprocess.check_output('hello', text=True)") == "hello\n"

    seen = peer.value("open('/usr/share/seen').read()")
    assert seen.startswith("0\nCapEff:\t00000000000000fb\n")
    assert key not in seen
    assert str(data) not in seen
    assert "reached elsewhere" not in seen
    # The server is as confined as any other.
    assert "CapEff:\t0000000000000000" in peer.value("open('/proc/self/status').read()")
    assert peer.value("os.access('/usr/bin', os.W_OK)") is False

    # The image needs no network once it is made, and it keeps the entry point of its base.
    requests = len(mirror.requests)
    options = box | {"packages": ["hello"], "install_network": "off"}
    name = daemon.add({"args": ["-c", (data / "probe.py").read_text()], "box": options})
    assert daemon.open(name).value("os.path.exists('/usr/bin/hello')")
    assert len(mirror.requests) == requests

    assert daemon.request("POST", "/v1/daemon/gc")["images"] == 0
    assert remove_all(daemon) == 1


@docker_only
@pytest.mark.integration
def test_daemons_share_an_image_until_the_last_has_no_use_for_it(start, box, mirror):
    first = start()
    second = start()
    first.prepare(first.add_probe(packages=["other"], **box))
    requests = len(mirror.requests)
    name = second.add_probe(packages=["other"], **box)
    second.prepare(name)
    remove_all(first)
    assert second.open(name).value("os.path.exists('/usr/bin/other')")
    assert len(mirror.requests) == requests


@docker_only
def test_a_name_is_never_a_pattern(start, box, mirror):
    daemon = start()
    error = refusal(daemon, packages=["ot.er", "other+", "other"], **box)
    assert (error.code, error.phase) == ("image_unavailable", "image")
    assert "have no package ot.er, other+." in error.message
    assert not daemon.sandboxes()
    assert remove_all(daemon) == 0


@docker_only
@pytest.mark.integration
def test_install_network_binds_apt(start, base, mirror):
    daemon = start()
    requests = len(mirror.requests)
    assert "install_network is off" in refusal(daemon, packages=["other"], image=base, install_network="off").message

    name = daemon.add_probe(packages=["other"], image=base, install_network=["elsewhere.test"])
    with pytest.raises(RefusedError, match="apt-get update"):
        daemon.prepare(name)
    assert f"boxd edit {name} --install-network mirror.test" in daemon.log(name)
    assert len(mirror.requests) == requests

    # What the image has already needs no network.
    daemon.prepare(daemon.add_probe(packages=["python3"], image=base, install_network="off"))


@docker_only
@pytest.mark.integration
@pytest.mark.parametrize("removed", ["/usr/bin/apt-get", "/usr/bin/sh"])
def test_an_image_without_apt_is_explained(daemon, removed):
    image = images.derive(f"boxd-test-no-{removed.rpartition('/')[2]}", f"RUN rm {removed}")
    assert "has no apt, so jq cannot be added" in refusal(daemon, packages=["jq"], image=image).message


@docker_only
@pytest.mark.integration
def test_an_install_gets_a_compiler_and_its_server_does_not(start, box, mirror):
    daemon = start()
    package = build_files("native", "SEEN = subprocess.check_output('gcc', text=True)")
    project = daemon.project(
        {"requirements.txt": "./native", **{f"native/{path}": text for path, text in package.items()}}
    )
    name = daemon.add_probe(project, **box)
    peer = daemon.open(name)
    assert peer.value("__import__('native').SEEN") == "compiled\n"
    assert not peer.value("os.path.exists('/usr/bin/gcc')")

    # The environment is bound to the server's image, so it outlasts the compiler's.
    environments = daemon.environments()
    assert daemon.request("POST", "/v1/daemon/gc")["images"] == 1
    daemon.open(name)
    assert daemon.environments() == environments


@bubblewrap_only
def test_the_host_has_a_package_or_is_told_to_install_it(daemon):
    daemon.prepare(daemon.add_probe(packages=["git"]))
    error = refusal(daemon, packages=["git", "no-such-package", "gi.t"])
    assert "`sudo apt-get install gi.t no-such-package`" in error.hint
