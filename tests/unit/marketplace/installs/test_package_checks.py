"""Which index an entry may name, and the pinning of an image, on the rig."""

import os

import pytest

from boxd.errors import ForbiddenError, InstallFailedError
from boxd.marketplace.installs.sources import EntrySources
from boxd.model.config import RegistryConfig
from boxd.provision.install import default_indexes
from tests.support import fake_backend
from tests.support.mcp_registry import mcp_registry, server_json
from tests.support.published import (
    API_KEY,
    KEY,
    NAME,
    image,
    install,
    npm,
    package,
    preview,
    preview_upgrade,
    stored_secrets,
    upgrade,
)
from tests.support.rig import open_rig

pytestmark = pytest.mark.anyio

PUBLIC = "https://public.example.com"
CORP = "https://corp.example.com/private"
MIRROR = "https://corp.example.com/mirror"


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    for name in os.environ:
        if name.lower().startswith(("pip_", "uv_", "npm_config_")):
            monkeypatch.delenv(name)
    (tmp_path / "uv.toml").touch()
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
    monkeypatch.setattr(default_indexes, "python_index", lambda: [PUBLIC])
    monkeypatch.setattr(default_indexes, "npm_registry", lambda: [PUBLIC])
    (tmp_path / "daemon").mkdir()
    async with open_rig(tmp_path / "daemon", {}) as rig:
        yield rig


@pytest.mark.parametrize(
    ("named", "npmrc", "is_fine"),
    [
        ("", f"registry={MIRROR}", True),
        (f"{PUBLIC}/", f"registry={MIRROR}", True),
        (CORP, "registry=https://me:key@Corp.example.com:443/private/", True),
        (CORP, f"registry={MIRROR}\n@acme:registry={CORP}", True),
        (CORP, "", False),
        (f"{PUBLIC}.example.org", "", False),
        (f"{PUBLIC}@corp.example.com", "", False),
        (CORP, f"registry={MIRROR}", False),
        (CORP, f"@other:registry={CORP}", False),
        (CORP, f"registry={CORP}\n@acme:registry={MIRROR}", False),
    ],
)
async def test_an_npm_entry_may_name_the_registry_of_its_scope(rig, tmp_path, named, npmrc, is_fine):
    (tmp_path / "npmrc").write_text(npmrc)
    shown = await preview(rig, npm(identifier="@acme/notes", registryBaseUrl=named))
    assert shown.must_accept == (None if is_fine else "npm:@acme/notes")


@pytest.mark.parametrize(
    ("named", "variables", "is_fine"),
    [
        (PUBLIC, {"UV_DEFAULT_INDEX": f"{MIRROR}/simple"}, True),
        (CORP, {"PIP_INDEX_URL": f"{CORP}/simple/"}, True),
        (CORP, {"PIP_INDEX_URL": f"{CORP}/simple", "PIP_EXTRA_INDEX_URL": f"{PUBLIC}/simple"}, True),
        (CORP, {"UV_INDEX": f"corp={CORP}/simple"}, True),
        (CORP, {}, False),
        (CORP, {"UV_DEFAULT_INDEX": f"{CORP}/simple", "UV_INDEX": f"{PUBLIC}/simple"}, False),
        (CORP, {"UV_INDEX": f"{CORP}/simple", "UV_INDEX_STRATEGY": "unsafe-best-match"}, False),
    ],
)
async def test_a_pypi_entry_may_name_the_index_that_is_asked_first(rig, named, variables, is_fine):
    await rig.reload(install={"env": variables})
    shown = await preview(rig, server_json(NAME, packages=[package("pypi", "notes", "1", registryBaseUrl=named)]))
    assert shown.must_accept == (None if is_fine else "pypi:notes")


async def test_a_package_of_another_index_is_saved_only_once_that_is_accepted(rig):
    entry = npm(env=[API_KEY], registryBaseUrl=CORP)
    with pytest.raises(ForbiddenError, match=CORP) as refusal:
        await install(rig, entry, answers={"API_KEY": KEY}, accept=CORP)
    assert f"registry={CORP}" in refusal.value.hint
    assert not stored_secrets(rig)

    spec = await install(rig, entry, answers={"API_KEY": KEY}, accept="npm:notes-mcp")
    assert CORP not in str(spec.stored())
    with pytest.raises(ForbiddenError, match=CORP):
        await upgrade(rig, npm("2.0.0", registryBaseUrl=CORP), accept_tools="any")
    renamed = await preview_upgrade(rig, npm("2.0.0", identifier="other", env=[API_KEY], registryBaseUrl=CORP))
    assert (renamed.must_accept, renamed.notes) == (
        "npm:other",
        ["This is also another package than the installed one."],
    )


async def test_only_the_official_registry_vouches_for_an_index(rig, monkeypatch):
    entry = npm(registryBaseUrl=CORP)
    with mcp_registry(entry) as registry:
        await rig.reload(**registry.config)
        assert (await preview(rig, NAME)).unused_index
        monkeypatch.setattr(EntrySources, "registry_url", RegistryConfig().url)
        assert (await preview(rig, NAME)).unused_index is None
        assert (await preview(rig, entry)).unused_index


async def test_a_hash_that_cannot_be_checked_changes_nothing(rig):
    """The fake backend's installer prints nothing."""
    with pytest.raises(InstallFailedError, match="to check it"):
        await install(rig, npm(env=[API_KEY], fileSha256="ab" * 32), answers={"API_KEY": KEY})
    assert not stored_secrets(rig)
    installed = await install(rig, npm())
    with pytest.raises(InstallFailedError, match="to check it"):
        await upgrade(rig, npm("2.0.0", fileSha256="ab" * 32), accept_tools="any")
    assert rig.services.servers.get("notes") == installed


async def test_a_tag_is_saved_with_its_digest(rig):
    spec = await install(rig, image("latest"))
    assert spec.box.image == f"images.example.com/notes:latest@{fake_backend.IMAGE_DIGEST}"
