// How a server stands, and what its sandbox allows, in plain words.

import { api, path } from "../api.js";
import { language, t } from "../language.js";
import { useLoaded } from "../loading.js";
import { Badge, html, Icon, Switch } from "../parts.js";
import { megabytes, visible } from "../text.js";

export const patchServer = (name, changes) => api("PATCH", path`servers/${name}`, changes);

/** It differs whenever the spec does. */
export const specKey = ({ status, ...spec }) => JSON.stringify(spec);

export const useSessions = () =>
  useLoaded((signal) => api("GET", "sessions", undefined, { signal }), [], { poll: true }).data?.sessions;

const quoted = (word) => (/^[^\s"']+$/.test(word) ? word : JSON.stringify(word));

export const commandLine = ({ url, command, box, args = [] }) =>
  visible(url ?? [command ?? box?.image, ...args.map(quoted)].join(" "));

export const OnOff = ({ server: { name, enabled } }) => html`
  <${Switch}
    isOn=${enabled}
    label=${t("Use {name}", { name })}
    save=${(isOn) => patchServer(name, { enabled: isOn })}
  />
`;

export function State({ server }) {
  const [tone, name, title] = {
    running: ["good", t("Running")],
    warm: ["good", t("Warm"), t("A process is waiting for the next client")],
    starting: ["info", t("Starting")],
    stopped: ["", t("Stopped"), t("It starts when it is used")],
    failed: ["bad", t("Failed")],
    disabled: ["", t("Off")],
  }[server.status.state];
  return html`
    <${Badge} tone="dot ${tone}" title=${title}>${name}<//>
  `;
}

export function Badges({ server }) {
  const { held, refused = [] } = server.status;
  const trust = server.trusted
    ? html`
        <${Badge} tone="info" title=${t("Changed tool definitions are accepted without asking")}>${t("Trusted")}<//>
      `
    : html`
        <${Badge} title=${t("A changed tool definition is held back until you approve it")}>${t("Untrusted")}<//>
      `;
  return html`
    <div class="badges">
      <${State} server=${server} />
      ${trust}
      ${
        held.length > 0 &&
        html`
          <${Badge} tone="warn">${t("To approve: {count}", { count: held.length })}<//>
        `
      }
      ${
        refused.length > 0 &&
        html`
          <${Badge} tone="warn">${t("Refused hosts: {count}", { count: refused.length })}<//>
        `
      }
    </div>
  `;
}

/** The sums over processes or sessions, or dashes where there are none. */
export function usage(measured) {
  const known = measured.filter((each) => each.memory_bytes !== null);
  const sum = (key) => known.reduce((total, each) => total + each[key], 0);
  return known.length ? [`${sum("cpu_percent").toFixed(1)}%`, megabytes(sum("memory_bytes") / 2 ** 20)] : ["–", "–"];
}

export function Figures({ server, sessions = [] }) {
  const [cpu, memory] = usage(sessions.flatMap((each) => each.processes).filter((each) => each.server === server.name));
  const figures = [
    [t("Tools"), server.status.tools ?? "–"],
    [t("CPU"), cpu],
    [t("Memory"), memory],
  ];
  return html`
    <dl class="figures">
      ${figures.map(
        ([name, value]) => html`
          <div>
            <dt>${name}</dt>
            <dd>${value}</dd>
          </div>
        `,
      )}
    </dl>
  `;
}

export function networkInWords(network) {
  if (network === "on") return t("Can reach any host, your own network too");
  if (!Array.isArray(network)) return t("No network");
  const hosts = network.map((host) => (host === "*" ? t("any public host") : host));
  return t("Can reach only {hosts}", { hosts: new Intl.ListFormat(language).format(hosts) });
}

/** Each is an icon, a sentence, and whether it deserves a second look. */
function abilities({ remote, network, project, mounts, limits, ...more }) {
  if (remote) return [["globe", t("Runs at {host}, outside any sandbox", { host: remote }), true]];
  const isOffline = network === "off" || network === "deny";
  const place = ({ path, writable }) =>
    writable ? ["pen", t("Can read and change {path}", { path }), true] : ["folder", t("Can read {path}", { path })];
  return [
    [isOffline ? "lock" : "globe", networkInWords(network), network === "on"],
    project && (project.writable ? place(project) : ["folder", t("Can read a copy of {path}", project)]),
    ...mounts.map(place),
    !project && !mounts.length && ["lock", t("Sees none of your files")],
    !more.persist && ["alert", t("Loses its home folder when it stops"), true],
    !more.read_only_rootfs && ["pen", t("Can change its own system files")],
    more.as_root && ["alert", t("Runs as root, without capabilities"), true],
    ["chip", t("Up to {cpus} CPU and {memory}", { cpus: limits.cpus, memory: megabytes(limits.memory_mb) })],
  ].filter(Boolean);
}

export function Abilities({ sandbox }) {
  const listed = sandbox ? abilities(sandbox) : [["alert", t("The policy does not let it start"), true]];
  return html`
    <ul class="abilities">
      ${listed.map(
        ([icon, text, isWide]) => html`
          <li class=${isWide ? "wide" : ""}>
            <${Icon} name=${icon} />
            <span>${visible(text)}</span>
          </li>
        `,
      )}
    </ul>
  `;
}
