"""Holds `box.packages` and `box.browser` to a profile. No I/O."""

from boxd.diagnostics import BoxKey, UnsetOption
from boxd.errors import ProfileViolationError
from boxd.model.profile import Profile
from boxd.model.server import BoxOptions

# A ceiling admits `box.browser` by having this package.
_BROWSER = "chromium"


def may_add_any_package(profile: Profile) -> bool:
    """Tell whether a spec may ask for any package under this profile."""
    return _allowed_packages(profile) is None


def check_packages(asked: BoxOptions, profile: Profile, name: str) -> None:
    """Raise ProfileViolationError if a spec asks for a package or a browser that the profile `name` does not allow."""
    allowed = _allowed_packages(profile)
    if allowed is None:
        return
    wanted = {BoxKey.PACKAGES: asked.packages or [], BoxKey.BROWSER: [_BROWSER] if asked.browser else []}
    for key, packages in wanted.items():
        beyond = ", ".join(package for package in packages if package not in allowed)
        if beyond:
            raise ProfileViolationError(
                f"box.{key}: the profile {name!r} does not allow {beyond}. "
                f"It allows these packages: {', '.join(sorted(allowed)) or 'none'}.",
                f"Add it to packages under [profiles.{name}.ceilings] in boxd.toml, or choose another profile.",
                fixes=[UnsetOption(key, purpose="To do without")],
            )


def _allowed_packages(profile: Profile) -> set[str] | None:
    """Return the packages that a spec may ask for, or None if there is no such bound.

    Whoever locks the image or its packages means to decide what is in it, and a browser is a package too. So either
    lock counts as an empty ceiling, unless one is set.
    """
    if profile.ceilings.packages is None and {"image", "packages"}.isdisjoint(profile.locked):
        return None
    allowed = {*(profile.ceilings.packages or ()), *(profile.defaults.packages or ())}
    if profile.defaults.browser:
        allowed.add(_BROWSER)
    return allowed
