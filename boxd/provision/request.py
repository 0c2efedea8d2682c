"""What provisioning is asked for."""

from dataclasses import dataclass

from boxd.backends import Tree
from boxd.policy.plan import Plan
from boxd.provision.deadline import StartupDeadline
from boxd.provision.home_names import HomeName
from boxd.telemetry.progress import ProgressReporter


@dataclass(frozen=True)
class ProvisionRequest:
    """A request to get ready all that one process starts from."""

    plan: Plan
    # A saved server keeps its environment until it is updated. The others share theirs by what they ask for.
    is_saved: bool
    # None if the process is to keep no HOME, whatever its plan says.
    home: HomeName | None
    progress: ProgressReporter
    deadline: StartupDeadline
    # Whether to resolve the dependencies afresh, for an update.
    renews_dependencies: bool = False
    # What the process sees beside the files of its plan.
    extra_trees: tuple[Tree, ...] = ()
