"""Entries for the tests of installs and upgrades, and short ways to ask a rig for those."""

import json
from dataclasses import replace

from boxd.marketplace.installs.requests import InstallRequest, UpgradeRequest
from boxd.telemetry.progress import ignore_event
from tests.support import fake_backend
from tests.support.mcp_registry import server_json

NAME = "com.example/notes"
KEY = "key-that-the-user-typed"
API_KEY = {"name": "API_KEY", "isRequired": True, "isSecret": True}
IMAGE_OF_A_SERVER = replace(fake_backend.IMAGE, entrypoint=("fake",))


def package(kind, identifier, version, env=(), args=(), **more):
    return {
        "registryType": kind,
        "identifier": identifier,
        "version": version,
        "transport": {"type": "stdio"},
        "environmentVariables": list(env),
        "packageArguments": list(args),
        **more,
    }


def npm(version="1.0.0", *, identifier="notes-mcp", **parts):
    return server_json(NAME, version, packages=[package("npm", identifier, version, **parts)])


def image(version="1.0.0", *, repository="images.example.com/notes", **parts):
    """The fake backend runs an image without installing anything."""
    return server_json(NAME, version, packages=[package("oci", f"{repository}:{version}", version, **parts)])


def remote(url, version="1.0.0", **more):
    return server_json(NAME, version, remotes=[{"type": "streamable-http", "url": url, **more}])


def positional(hint, **more):
    return {"type": "positional", "valueHint": hint, **more}


def named(option, **more):
    return {"type": "named", "name": option, **more}


def source_of(document):
    return {"registry": document} if isinstance(document, str) else {"server_json": json.dumps(document)}


async def preview(rig, document, **choices):
    return await rig.services.installs.preview(InstallRequest(source=source_of(document), **choices))


async def install(rig, document, **choices):
    plan = await rig.services.installs.install(InstallRequest(source=source_of(document), **choices))
    return rig.services.servers.get(plan.name)


def _upgrade_request(document, choices):
    return UpgradeRequest(source=document and source_of(document), **choices)


async def preview_upgrade(rig, document=None, **choices):
    return await rig.services.upgrades.preview("notes", _upgrade_request(document, choices))


async def upgrade(rig, document=None, **choices):
    return await rig.services.upgrades.upgrade("notes", _upgrade_request(document, choices), ignore_event)


def stored_secrets(rig):
    return {name: secret.value for name, secret in rig.store.snapshot.secrets.items()}
