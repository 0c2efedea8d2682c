"""What an install or an upgrade would do, as far as the answers so far tell."""

from dataclasses import dataclass, field
from typing import Any

from boxd.errors import ForbiddenError
from boxd.marketplace.entries.records import EntryInput, InstallOption
from boxd.marketplace.installs.remote_hosts import RemoteHost
from boxd.marketplace.installs.sources import FoundEntry
from boxd.model.raw import escape, unescape
from boxd.model.server import ServerSpec
from boxd.registry.proposals import Proposal


@dataclass(frozen=True)
class UnusedIndex:
    """An index in which an entry says that its package is published, and from which this machine would not take it."""

    url: str
    # How to make the machine use it.
    advice: str


@dataclass(kw_only=True)
class EntryPreview:
    """An entry with one of its options chosen. All from `spec` on is there only once no input is `missing`."""

    name: str
    found: FoundEntry
    # As the entry lists it.
    option: InstallOption
    inputs: tuple[EntryInput, ...] = ()
    missing: list[EntryInput] = field(default_factory=list)

    spec: ServerSpec | None = None
    new_secrets: dict[str, str] = field(default_factory=dict, repr=False)
    # A local server has a proposal, and a remote one a host.
    proposal: Proposal | None = None
    remote: RemoteHost | None = None
    # The address or the package that the user must agree to by name, before anything is sent there.
    must_accept: str | None = None
    # With this, `must_accept` is the package, which would come from the machine's own index.
    unused_index: UnusedIndex | None = None
    notes: list[str] = field(default_factory=list)

    def with_secrets_written_out(self) -> dict[str, Any]:
        """Return the spec with the values of its new secrets, which may name a host or a path. Never save this."""
        assert self.spec
        spec = self.spec.stored()
        spec["args"] = [escape(unescape(word, self.new_secrets)) for word in self.spec.args]
        spec["env"] = {name: escape(unescape(value, self.new_secrets)) for name, value in self.spec.env.items()}
        return spec

    def check_acceptance(self, accepted: str | None) -> None:
        if self.unused_index and self.must_accept != accepted:
            raise ForbiddenError(
                f"{self.must_accept} is published at {self.unused_index.url}, and would come from another index.",
                f"{self.unused_index.advice} To take it from the machine's index, give just that package as `accept`.",
            )
        if self.must_accept not in (None, accepted):
            raise ForbiddenError(
                f"The entry leads to {self.must_accept}, which you have not agreed to.",
                "Nothing was sent there, and nothing was changed. To agree, give just that as `accept`.",
            )
