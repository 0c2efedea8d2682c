// The parts that several views use to show a server: its state, its usage, and what its sandbox allows.

import { api, path } from "../api.js";
import { language, t } from "../language.js";
import { useLoaded } from "../loading.js";
import { Badge, html, Icon, Switch } from "../parts.js";
import { formatMegabytes, visibleText } from "../text.js";

const BYTES_PER_MEGABYTE = 2 ** 20;
const STATE_BADGES = {
  running: { tone: "good", label: t("Running") },
  warm: { tone: "good", label: t("Warm"), title: t("A process is waiting for the next client") },
  starting: { tone: "info", label: t("Starting") },
  stopped: { tone: "", label: t("Stopped"), title: t("It starts when it is used") },
  failed: { tone: "bad", label: t("Failed") },
  disabled: { tone: "", label: t("Off") },
};

export function patchServer(name, changes) {
  return api("PATCH", path`servers/${name}`, changes);
}

/** Returns a text that changes whenever a server's spec does, but not when only its status does. */
export function specVersion({ status, ...spec }) {
  return JSON.stringify(spec);
}

/** Polls the open sessions. Returns undefined until they have been loaded. */
export function useSessions() {
  const { data } = useLoaded((signal) => api("GET", "sessions", undefined, { signal }), [], { poll: true });
  return data?.sessions;
}

/** Returns the URL of a remote server, or the command line of a local one. */
export function commandLine({ url, command, box, args = [] }) {
  const words = [command ?? box?.image, ...args.map(quoteIfNeeded)];
  return visibleText(url ?? words.join(" "));
}

function quoteIfNeeded(argument) {
  const isPlain = /^[^\s"']+$/.test(argument);
  return isPlain ? argument : JSON.stringify(argument);
}

export function EnabledSwitch({ server }) {
  const { name } = server;
  const save = (enabled) => patchServer(name, { enabled });
  return html`<${Switch} isOn=${server.enabled} label=${t("Use {name}", { name })} save=${save} />`;
}

export function StateBadge({ server }) {
  const { tone, label, title } = STATE_BADGES[server.status.state];
  return html`<${Badge} tone="dot ${tone}" title=${title}>${label}<//>`;
}

function TrustBadge({ server }) {
  if (server.trusted) {
    const title = t("Changed tool definitions are accepted without asking");
    return html`<${Badge} tone="info" title=${title}>${t("Trusted")}<//>`;
  }
  const title = t("A changed tool definition is held back until you approve it");
  return html`<${Badge} title=${title}>${t("Untrusted")}<//>`;
}

/** A server's state and trust, and the counts of what is waiting for the user. */
export function ServerBadges({ server }) {
  const heldCount = server.status.held.length;
  const refusedCount = server.status.refused?.length ?? 0;
  return html`
    <div class="badges">
      <${StateBadge} server=${server} />
      <${TrustBadge} server=${server} />
      ${heldCount > 0 && html`<${Badge} tone="warn">${t("To approve: {count}", { count: heldCount })}<//>`}
      ${refusedCount > 0 && html`<${Badge} tone="warn">${t("Refused hosts: {count}", { count: refusedCount })}<//>`}
    </div>
  `;
}

/** Returns the total `{ cpu, memory }` of some processes or sessions as texts, or dashes if none has been measured. */
export function formatUsage(items) {
  const measured = items.filter((item) => item.memory_bytes !== null);
  if (!measured.length) return { cpu: "–", memory: "–" };

  const cpuPercent = measured.reduce((total, item) => total + item.cpu_percent, 0);
  const memoryBytes = measured.reduce((total, item) => total + item.memory_bytes, 0);
  return { cpu: `${cpuPercent.toFixed(1)}%`, memory: formatMegabytes(memoryBytes / BYTES_PER_MEGABYTE) };
}

/** A server's number of tools, and the CPU and memory that its processes use. */
export function ServerFigures({ server, sessions = [] }) {
  const allProcesses = sessions.flatMap((session) => session.processes);
  const { cpu, memory } = formatUsage(allProcesses.filter((process) => process.server === server.name));
  return html`
    <dl class="figures">
      <div><dt>${t("Tools")}</dt><dd>${server.status.tools ?? "–"}</dd></div>
      <div><dt>${t("CPU")}</dt><dd>${cpu}</dd></div>
      <div><dt>${t("Memory")}</dt><dd>${memory}</dd></div>
    </dl>
  `;
}

/** Returns the text to show for an entry in a list of hosts. */
export function hostLabel(host) {
  return host === "*" ? t("any public host") : host;
}

export function describeNetwork(network) {
  if (network === "on") return t("Can reach any host, your own network too");
  if (!Array.isArray(network)) return t("No network");

  const hosts = new Intl.ListFormat(language).format(network.map(hostLabel));
  return t("Can reach only {hosts}", { hosts });
}

/** The list of what a sandbox allows. `sandbox` is missing for a server that the policy refuses. */
export function Permissions({ sandbox }) {
  const items = listPermissions(sandbox).map(
    ({ icon, text, isRisky }) => html`
      <li class=${isRisky ? "wide" : ""}>
        <${Icon} name=${icon} />
        <span>${visibleText(text)}</span>
      </li>
    `,
  );
  return html`<ul class="abilities">${items}</ul>`;
}

/** Returns `{ icon, text, isRisky }` for each thing that a sandbox allows. The risky ones are highlighted. */
function listPermissions(sandbox) {
  if (!sandbox) return [{ icon: "alert", text: t("The policy does not let it start"), isRisky: true }];
  if (sandbox.remote) {
    return [{ icon: "globe", text: t("Runs at {host}, outside any sandbox", { host: sandbox.remote }), isRisky: true }];
  }

  const permissions = [networkPermission(sandbox.network), ...filePermissions(sandbox)];
  for (const port of sandbox.ports) {
    const text = t("Listens on port {port} of this machine", { port: String(port) });
    permissions.push({ icon: "globe", text, isRisky: true });
  }
  if (!sandbox.persist) {
    permissions.push({ icon: "alert", text: t("Loses its home folder when it stops"), isRisky: true });
  }
  if (!sandbox.read_only_rootfs) {
    permissions.push({ icon: "pen", text: t("Can change its own system files") });
  }
  if (sandbox.as_root) {
    permissions.push({ icon: "alert", text: t("Runs as root, without capabilities"), isRisky: true });
  }

  const limits = { cpus: sandbox.limits.cpus, memory: formatMegabytes(sandbox.limits.memory_mb) };
  permissions.push({ icon: "chip", text: t("Up to {cpus} CPU and {memory}", limits) });
  if (sandbox.persist || !sandbox.read_only_rootfs) {
    const size = formatMegabytes(sandbox.limits.disk_mb);
    permissions.push({ icon: "folder", text: t("Up to {size} of its own files", { size }) });
  }
  return permissions;
}

function networkPermission(network) {
  const isOffline = network === "off" || network === "deny";
  return { icon: isOffline ? "lock" : "globe", text: describeNetwork(network), isRisky: network === "on" };
}

function filePermissions({ project, mounts }) {
  if (!project && !mounts.length) return [{ icon: "lock", text: t("Sees none of your files") }];

  const mountPermissions = mounts.map(folderPermission);
  if (!project) return mountPermissions;
  if (project.writable) return [folderPermission(project), ...mountPermissions];
  return [{ icon: "folder", text: t("Can read a copy of {path}", { path: project.path }) }, ...mountPermissions];
}

function folderPermission(folder) {
  const values = { path: folder.path };
  if (folder.writable) return { icon: "pen", text: t("Can read and change {path}", values), isRisky: true };
  return { icon: "folder", text: t("Can read {path}", values) };
}
