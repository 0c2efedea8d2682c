"""Names, finds and removes the images to which packages have been added.

Such an image is called boxd-packages-DIGEST:HOME, where the digest covers its base and its packages. Daemons on one
engine share it, and each gives it a tag with the id of its own home. A daemon removes only its own tag, and the engine
removes the image along with the last one.
"""

import hashlib
from collections.abc import Collection
from dataclasses import replace

from boxd.backends import Image, Report
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.backends.docker.package_builder import PackageBuilder
from boxd.backends.packages import PackageInstall, Packages

_PREFIX = "boxd-packages-"


class DockerPackageImages:
    """The `PackageImages` of an engine, for the daemon whose home has `home_id`."""

    def __init__(self, engine: Engine, builder: PackageBuilder, home_id: str) -> None:
        self._engine = engine
        self._builder = builder
        self._tag = home_id

    async def find(self, base: Image, packages: Packages) -> Image | None:
        name = f"{_repository(base, packages)}:{self._tag}"
        found = await self._engine.call_if_found(lambda api: api.inspect_image(name))
        return None if found is None else _describe(found["Id"], base, packages)

    async def make(self, base: Image, install: PackageInstall, report: Report) -> Image:
        repository = _repository(base, install.packages)
        of_other_daemons = await self._engine.call(lambda api: api.images(repository, quiet=True))
        image_id = of_other_daemons[0] if of_other_daemons else await self._builder.build(base, install, report)
        await self._engine.call(lambda api: api.tag(image_id, repository, self._tag))
        return _describe(image_id, base, install.packages)

    async def collect(self, kept_ids: Collection[str]) -> int:
        removed_count = 0
        for image in await self._engine.call(lambda api: api.images(f"{_PREFIX}*:{self._tag}")):
            if image["Id"] in kept_ids:
                continue
            for name in image["RepoTags"]:
                is_own = name.startswith(_PREFIX) and name.endswith(f":{self._tag}")
                if is_own and await self._remove(name):
                    removed_count += 1
        return removed_count

    async def _remove(self, name: str) -> bool:
        """Remove a tag, and tell whether that worked. The engine refuses it for the last one of an image in use."""
        try:
            await self._engine.call(lambda api: api.remove_image(name))
        except EngineRefusedError:
            return False
        return True


def _repository(base: Image, packages: Packages) -> str:
    identity = " ".join((base.base_id or base.id, str(packages.browser), *packages.names))
    return _PREFIX + hashlib.sha256(identity.encode()).hexdigest()[:32]


def _describe(image_id: str, base: Image, packages: Packages) -> Image:
    """The engine has stored the settings of the container that made the image, so the base's are used instead."""
    return replace(base, id=image_id, base_id=None, name=f"{base.name} with {', '.join(packages.all_names)}")
