"""Makes the daemon's parts, and hands each one the others that it uses. No other code knows them all."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd.api.call_rates import CallRates
from boxd.api.lazy_streamable import LazyStreamable
from boxd.api.served_requests import ServedRequests
from boxd.api.services import Services
from boxd.api.shown_plans import ShownPlans
from boxd.api.sign_ins import SignIns
from boxd.backends.registry import Choice
from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog
from boxd.catalog.discovery import Discovery
from boxd.catalog.list_cache import ListCache
from boxd.catalog.list_fetcher import ListFetcher
from boxd.catalog.listings import Listings
from boxd.catalog.review import ToolReview
from boxd.catalog.trials import Trial
from boxd.catalog.watchers import CatalogWatchers
from boxd.daemon.reconciler import Reconciler
from boxd.langbot import LangBot, LangBotServices
from boxd.logins import Logins
from boxd.logins.keeper import LoginKeeper
from boxd.marketplace.bundles.storage import Bundles
from boxd.marketplace.installs.installing import Installs
from boxd.marketplace.installs.package_checks import PackageChecks
from boxd.marketplace.installs.saving import InstallSaver
from boxd.marketplace.installs.sources import EntrySources
from boxd.marketplace.mcp_registry.client import RegistryClient
from boxd.marketplace.upgrades.newer_versions import NewerVersions
from boxd.marketplace.upgrades.tool_changes import AcceptedTools
from boxd.marketplace.upgrades.upgrading import Upgrades
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.provision.cache import Cache
from boxd.provision.dependencies import Dependencies
from boxd.provision.disk_watch import DiskWatch
from boxd.provision.dry_runs import DryRuns
from boxd.provision.environments import Environments
from boxd.provision.homes import KeptHomes
from boxd.provision.image_uses import ImageUses
from boxd.provision.images import ImageFetcher
from boxd.provision.installer import Installer
from boxd.provision.lookup import DependencyLookup
from boxd.provision.package_lookup import PackageLookup
from boxd.provision.project_builds import ProjectBuilds
from boxd.provision.provisioner import Provisioner
from boxd.provision.runtimes.choosing import Runtimes
from boxd.provision.runtimes.inventory import Inventories
from boxd.provision.runtimes.notes import RuntimeNotes
from boxd.provision.runtimes.store import RuntimeStore
from boxd.provision.staging import Stages
from boxd.registry.agents import Agents
from boxd.registry.apply import Applier
from boxd.registry.changes import Changes
from boxd.registry.pins import Pins
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.registry.tokens import Tokens
from boxd.registry.unsaved import UnsavedServers
from boxd.relay.connector import Connector
from boxd.relay.shared_processes import SharedProcesses
from boxd.store import Store
from boxd.supervisor import buffers
from boxd.supervisor.crash_loops import CrashLoops
from boxd.supervisor.disk_bounds import DiskBounds
from boxd.supervisor.launcher import Launcher
from boxd.supervisor.ports import HostPorts
from boxd.supervisor.preparer import Preparer
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.readiness import Readiness
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.start_inputs import StartInputsReader
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.upkeep import Upkeep
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks
from boxd.telemetry.audit import Audit
from boxd.telemetry.history import History
from boxd.telemetry.logs import Logs
from boxd.telemetry.metrics import Metrics
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.tracing import start_tracing


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A daemon without its sockets: the parts that routes use, and the order in which all start and stop."""

    services: Services
    langbot: LangBot
    store: Store
    changes: Changes
    images: ImageFetcher
    runtimes: Runtimes
    installer: Installer
    cache: Cache
    disk: DiskWatch
    unsaved: UnsavedServers
    warm: WarmPool
    shared: SharedProcesses
    listings: Listings
    reconciler: Reconciler
    _tasks: Tasks = field(default_factory=Tasks)

    @property
    def is_busy(self) -> bool:
        """Whether stopping now would cut something short, such as an install whose client may come back."""
        has_clients = any(not process.is_warm for process in self.services.processes)
        is_provisioning = self.images.is_busy or self.runtimes.store.is_busy or self.installer.is_busy
        return has_clients or bool(self.unsaved) or is_provisioning or self.services.logins.is_busy

    def start(self) -> None:
        """Begin the work that goes on in the background."""
        self._tasks.spawn(self.store.write_in_background())
        self._tasks.spawn(self.cache.maintain())
        self._tasks.spawn(self.disk.run())
        self._tasks.spawn(self.services.tokens.expire_in_background())
        for name in self.services.servers.saved():
            self.warm.follow(name)

    async def drain(self) -> None:
        """Take no more clients or calls, and return when the calls that are running have been answered."""
        self.services.supervisor.stop_admitting()
        await self.warm.close()
        await self.services.supervisor.drain()

    async def close(self) -> None:
        """Stop everything. The processes go first, so that their clients still hear why."""
        services = self.services
        services.supervisor.stop_admitting()
        await self.warm.close()
        await services.supervisor.close()
        await services.logins.close()
        await services.upkeep.close()
        await self.reconciler.close()
        await self.images.close()
        await self.runtimes.close()
        await self.installer.close()
        await services.sessions.close()
        await self.cache.flush()
        services.logs.dismiss_followers()

        await self.shared.close()
        await self.listings.close()
        await services.streamable.close()
        await self.langbot.close()
        await self._tasks.close()
        await services.logs.writer.close()
        await services.monitor.close()


def wire(home: Home, store: Store, choice: Choice, config: Callable[[], Config]) -> Parts:
    """Make every part, from the lowest layer up. `config()` gives the config that is in force."""
    backend = choice.backend
    changes = Changes()

    # Telemetry.
    logs = Logs(home.state / "logs", config)
    metrics = Metrics(backend.name, lambda: store.snapshot)
    history = History(home.state / "calls", config, metrics, start_tracing(os.environ))
    buffers.budget.limits = lambda: config().limits
    monitor = Monitor(Audit(home.state / "audit", config), metrics, history)
    buffers.budget.on_cut_off = lambda error: monitor.record_refusal(error.code, error.message)

    # Provisioning.
    images = ImageFetcher(backend, config, ImageUses(home.state / "images"), monitor)
    stages = Stages(backend.storage.artifacts)
    environments = Environments(backend.storage.artifacts)
    disk = DiskWatch(backend.storage, config)
    installer = Installer(backend, images, environments, store.bindings, config, monitor, disk)
    homes = KeptHomes(backend.storage.volumes)
    runtime_notes = RuntimeNotes(home.state / "runtime-notes")
    inventories = Inventories(backend, runtime_notes, config)
    runtime_store = RuntimeStore(backend.storage.artifacts, inventories, config)
    runtimes = Runtimes(environments, inventories, runtime_store, runtime_notes, store.bindings)
    cache = Cache(backend.storage, environments, runtime_store, stages, store.bindings, config)
    provisioner = Provisioner(
        config=config,
        images=images,
        runtimes=runtimes,
        stages=stages,
        dependencies=Dependencies(environments, installer, store.bindings),
        builds=ProjectBuilds(backend, environments, installer, config),
        homes=homes,
        cache=cache,
    )

    # The registry.
    tokens = Tokens(store, changes, monitor)
    agents = Agents(store, tokens, homes, changes, monitor)
    secrets = Secrets(store, home.credentials, config, changes, monitor)
    unsaved = UnsavedServers(changes)
    servers = Servers(store, unsaved, agents, config, choice, changes, monitor, home.bundles)
    pins = Pins(store, changes)
    sources = SourceDigests(servers)
    applier = Applier(
        store=store,
        servers=servers,
        unsaved=unsaved,
        agents=agents,
        secrets=secrets,
        homes=homes,
        changes=changes,
        monitor=monitor,
    )

    logins = Logins(config, servers, secrets, LoginKeeper(store.logins, changes, monitor))

    # Supervision.
    sessions = Sessions(backend, config)
    processes = ProcessTable()
    crash_loops = CrashLoops()
    refusals = Refusals(monitor)
    disk_bounds = DiskBounds(
        config=config, storage=backend.storage, watch=disk, homes=homes, processes=processes, sessions=sessions
    )
    launcher = Launcher(
        config=config,
        servers=servers,
        secrets=secrets,
        logins=logins,
        sources=sources,
        catalog_tables=store.catalog,
        preparer=Preparer(provisioner, sessions),
        disk_bounds=disk_bounds,
        host_ports=HostPorts(lambda: home.serves_one_user(config())),
        refusals=refusals,
        crash_loops=crash_loops,
    )
    supervisor = Supervisor(
        config=config,
        agent_limits=agents.limits_of,
        processes=processes,
        launcher=launcher,
        crash_loops=crash_loops,
        unsaved=unsaved,
        pins=pins,
        changes=changes,
        logs=logs,
        monitor=monitor,
    )
    warm = WarmPool(
        config=config,
        servers=servers,
        supervisor=supervisor,
        processes=processes,
        sessions=sessions,
        inputs=StartInputsReader(servers, secrets, backend.images, homes),
    )
    upkeep = Upkeep(
        servers=servers,
        unsaved=unsaved,
        supervisor=supervisor,
        launcher=launcher,
        provisioner=provisioner,
        images=images,
        sessions=sessions,
        changes=changes,
        logs=logs,
        monitor=monitor,
    )

    # The relay.
    shared = SharedProcesses(config=config, supervisor=supervisor, warm=warm, changes=changes, history=history)
    connector = Connector(
        config=config, servers=servers, unsaved=unsaved, supervisor=supervisor, warm=warm, shared=shared
    )

    # The catalog.
    watchers = CatalogWatchers()
    list_cache = ListCache(agents, store.catalog, watchers)
    listings = Listings(
        config=config,
        servers=servers,
        pins=pins,
        sources=sources,
        connector=connector,
        shared=shared,
        cache=list_cache,
        fetcher=ListFetcher(config, connector, list_cache),
        watchers=watchers,
    )
    catalog = Catalog(
        servers=servers, agents=agents, pins=pins, listings=listings, tables=store.catalog, watchers=watchers
    )
    calls = CatalogCalls(servers=servers, connector=connector, listings=listings, catalog=catalog, history=history)
    discovery = Discovery(servers=servers, pins=pins, connector=connector, listings=listings, catalog=catalog)
    review = ToolReview(
        servers=servers,
        pins=pins,
        sources=sources,
        shared=shared,
        listings=listings,
        watchers=watchers,
        monitor=monitor,
    )

    # Published servers.
    mcp_registry = RegistryClient(config, secrets.value_of)
    bundles = Bundles(home.bundles, config, servers, processes, monitor)

    # Installs and upgrades.
    dry_runs = DryRuns(provisioner, installer, environments)
    lookup = DependencyLookup(dry_runs, backend.images)
    checks = PackageChecks(servers=servers, secrets=secrets, lookup=PackageLookup(dry_runs), images=backend.images)
    entry_sources = EntrySources(mcp_registry, bundles)
    saver = InstallSaver(
        store=store, servers=servers, unsaved=unsaved, secrets=secrets, changes=changes, monitor=monitor
    )
    installs = Installs(
        sources=entry_sources, servers=servers, secrets=secrets, saver=saver, lookup=lookup, checks=checks
    )
    upgrades = Upgrades(
        checks=checks,
        sources=entry_sources,
        servers=servers,
        secrets=secrets,
        saver=saver,
        accepted=AcceptedTools(pins, listings),
        upkeep=upkeep,
        new_trial=lambda: Trial(servers, connector, refusals),
    )

    # The routes' own state.
    served_requests = ServedRequests()
    sign_ins = SignIns(changes)
    streamable = LazyStreamable(config, connector, catalog, calls, listings)
    langbot_services = LangBotServices(
        config=config,
        backend=backend,
        servers=servers,
        supervisor=supervisor,
        sessions=sessions,
        upkeep=upkeep,
        connector=connector,
        monitor=monitor,
    )
    langbot = LangBot(langbot_services)

    metrics.processes.set_function(lambda: len(processes))
    metrics.add_tenant_gauge(
        "boxd_tenant_processes", "A tenant's processes.", lambda: (process.request.tenant for process in processes)
    )
    metrics.add_tenant_gauge("boxd_tenant_connections", "A tenant's connections.", served_requests.tenants)
    metrics.buffer_bytes.set_function(lambda: buffers.budget.total_bytes)
    metrics.sessions.set_function(lambda: len(sessions.slots))
    metrics.connections.set_function(lambda: len(served_requests))

    reconciler = Reconciler(
        servers=servers,
        supervisor=supervisor,
        processes=processes,
        sessions=sessions,
        warm=warm,
        crash_loops=crash_loops,
        refusals=refusals,
        logins=logins,
        homes=homes,
        logs=logs,
        pins=pins,
        sources=sources,
        shared=shared,
        listings=listings,
        served_requests=served_requests,
        sign_ins=sign_ins,
        streamable=streamable,
        langbot=langbot,
    )
    changes.subscribe(reconciler.apply)

    services = Services(
        config=config,
        choice=choice,
        servers=servers,
        agents=agents,
        secrets=secrets,
        tokens=tokens,
        logins=logins,
        applier=applier,
        bindings=store.bindings,
        bundles=bundles,
        supervisor=supervisor,
        processes=processes,
        sessions=sessions,
        refusals=refusals,
        upkeep=upkeep,
        readiness=Readiness(store, backend, disk),
        lookup=lookup,
        connector=connector,
        catalog=catalog,
        calls=calls,
        discovery=discovery,
        review=review,
        installs=installs,
        upgrades=upgrades,
        newer_versions=NewerVersions(mcp_registry, servers, home.state / "latest-versions.json"),
        mcp_registry=mcp_registry,
        logs=logs,
        monitor=monitor,
        served_requests=served_requests,
        shown_plans=ShownPlans(),
        call_rates=CallRates(agents, monitor),
        sign_ins=sign_ins,
        streamable=streamable,
    )
    return Parts(
        services=services,
        langbot=langbot,
        store=store,
        changes=changes,
        images=images,
        runtimes=runtimes,
        installer=installer,
        cache=cache,
        disk=disk,
        unsaved=unsaved,
        warm=warm,
        shared=shared,
        listings=listings,
        reconciler=reconciler,
    )
