"""When images are made, pulled and removed, on the fake backend."""

import asyncio
from dataclasses import replace

import pytest

from boxd.telemetry.progress import ignore_event
from tests.support.fake_backend import IMAGE
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


def needs_a_compiler(session, launch, report):
    if session.image.base_id:
        # This is the list of the package's programs.
        report('["tool"]')
        return 0
    report("error: command 'gcc' failed: No such file or directory")
    return 1


async def test_starts_that_want_the_same_packages_wait_for_one_image(rig):
    rig.backend.package_images.making_sec = 500
    await rig.save("a", box={"packages": ["jq", "curl"]})
    await rig.save("b", box={"packages": ["curl", "jq", "jq"]})
    await asyncio.gather(rig.open("a"), rig.open("b"))
    await rig.open("a")
    assert [install.packages.names for install in rig.backend.package_images.installs] == [("curl", "jq")]


async def test_gc_keeps_the_images_of_saved_servers(rig):
    for name in ("jq", "curl"):
        await rig.save(name, box={"packages": [name]})
        await (await rig.open(name)).leave()
    await rig.remove("curl")
    assert (await rig.services.upkeep.collect_garbage(None)).images == 1
    await rig.open("jq")
    assert len(rig.backend.package_images.installs) == 2


@pytest.mark.parametrize(("is_pulled", "used"), [(True, "newer"), (False, IMAGE.id)])
async def test_an_update_pulls_an_image_that_came_from_a_registry(rig, monkeypatch, is_pulled, used):
    present = [IMAGE]

    async def comes_from_its_registry(plan):
        return is_pulled

    async def find(plan):
        return present[-1]

    async def fetch(name, report, *, platform):
        present.append(replace(IMAGE, id="newer"))
        return present[-1]

    async def try_out(lease):
        await asyncio.sleep(1)

    monkeypatch.setattr(rig.backend.images, "find", find)
    monkeypatch.setattr(rig.backend.images, "fetch", fetch)
    monkeypatch.setattr(rig.backend.images, "comes_from_its_registry", comes_from_its_registry)
    await rig.save("a", box={"image": "some/image"})
    await rig.services.upkeep.update("a", ignore_event, try_out)
    assert [session.image.id for session in rig.backend.sessions] == [used]


async def test_the_time_for_a_compilers_image_is_not_the_starts(rig):
    rig.backend.install_step = needs_a_compiler
    rig.backend.package_images.making_sec = 500
    await rig.save("a", "tool", command="uvx", box={"install_network": "on"})
    await rig.open("a")
    assert rig.backend.sessions[-1].image == IMAGE


async def test_a_profile_that_bounds_packages_adds_no_compiler_to_a_specs_own_image(rig):
    rig.backend.install_step = needs_a_compiler
    box = {"profile": "strict", "install_network": "on"}
    await rig.save("a", "tool", command="uvx", box=box | {"image": "stranger/image"})
    with pytest.raises(RefusedError, match="add no compiler"):
        await rig.open("a")
    await rig.save("b", "tool", command="uvx", box=box)
    await rig.open("b")


@pytest.mark.parametrize(
    ("box", "gets_the_proxy"),
    [({}, True), ({"image": "stranger/image"}, False), ({"install_network": ["apt.example.test"]}, False)],
)
async def test_apt_is_given_the_proxy_only_in_the_operators_image_and_without_a_host_list(rig, box, gets_the_proxy):
    proxy = "http://proxy.test:3128"
    await rig.reload(install={"env": {"HTTP_PROXY": proxy}})
    await rig.save("a", box={"packages": ["jq"], **box})
    await rig.open("a")
    (install,) = rig.backend.package_images.installs
    assert install.proxies.get("http_proxy") == (proxy if gets_the_proxy else None)
    open_ports = {listener.port for listener in install.open_gate([]).routes.listeners}
    assert (3128 in open_ports) == gets_the_proxy
