// The first page: a card for each server, and a table of the sessions that they run in.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { announceChange } from "../loading.js";
import { Badge, Empty, Heading, html, Icon, NoMatch, Search } from "../parts.js";
import { matchesQuery, visibleText } from "../text.js";
import {
  commandLine,
  describeNetwork,
  EnabledSwitch,
  formatUsage,
  Permissions,
  ServerBadges,
  ServerFigures,
  specVersion,
  useSessions,
} from "./status.js";

const MAX_SERVERS_PER_REQUEST = 20;
const LISTABLE_STATES = ["stopped", "warm", "running"];

// This maps the name of each server whose tools were asked for, and are still unknown, to its `specVersion` then.
const requestedVersions = new Map();

/**
 * Asks the daemon to list the tools of the servers whose cards have no count yet, which starts those servers.
 * Each spec is tried only once, so that a broken server is not started again and again.
 */
function requestMissingToolCounts(servers) {
  for (const server of servers) {
    if (server.status.tools !== null) requestedVersions.delete(server.name);
  }

  const batch = servers.filter(needsToolCount).slice(0, MAX_SERVERS_PER_REQUEST);
  if (!batch.length) return;
  for (const server of batch) requestedVersions.set(server.name, specVersion(server));

  // The reply is not used. The counts, or the failures, arrive with the next list of servers.
  const names = batch.map((server) => server.name).join(",");
  api("GET", path`tools?wait=0&servers=${names}`).then(announceChange, announceChange);
}

function needsToolCount(server) {
  const { tools, state } = server.status;
  if (tools !== null || !LISTABLE_STATES.includes(state)) return false;
  return requestedVersions.get(server.name) !== specVersion(server);
}

export function ServersView({ servers }) {
  const [query, setQuery] = useState("");
  const sessions = useSessions();
  useEffect(() => requestMissingToolCounts(servers), [servers]);

  const actions = html`
    <${Search} label=${t("Search servers")} value=${query} setValue=${setQuery} />
    <${AddServerLink} />
  `;
  const showsSessions = sessions && (servers.length > 0 || sessions.length > 0);
  return html`
    <${Heading} title=${t("Servers")}>${servers.length > 0 && actions}<//>
    <${ServerCards} servers=${servers} sessions=${sessions} query=${query} />
    ${showsSessions && html`<${Sessions} sessions=${sessions} servers=${servers} />`}
  `;
}

function AddServerLink() {
  return html`
    <a class="button primary" href="#/add/local">
      <${Icon} name="plus" />
      ${t("Add a server")}
    </a>
  `;
}

function ServerCards({ servers, sessions, query }) {
  if (!servers.length) {
    return html`
      <${Empty}
        title=${t("No servers yet")}
        text=${t("Add one by its command or its URL, or bring over those that your editor has.")}
      >
        <${AddServerLink} />
        <a class="button" href="#/add/paste">${t("Paste a config")}</a>
      <//>
    `;
  }

  const matching = servers.filter((server) => matchesQuery(query, server.name, commandLine(server)));
  if (!matching.length) return html`<${NoMatch} query=${query} />`;
  return html`
    <div class="cards">
      ${matching.map((server) => html`<${ServerCard} key=${server.name} server=${server} sessions=${sessions} />`)}
    </div>
  `;
}

function ServerCard({ server, sessions }) {
  const { name, status } = server;
  const command = commandLine(server);
  return html`
    <article class="card server ${status.state}" aria-label=${name}>
      <header>
        <h2><a href=${path`#/servers/${name}`}>${name}</a></h2>
        <${EnabledSwitch} server=${server} />
      </header>
      <p class="code muted clipped" title=${command}>${command}</p>
      <${ServerBadges} server=${server} />
      ${status.state === "failed" && html`<p class="problem">${visibleText(status.error.message)}</p>`}
      <${Permissions} sandbox=${status.sandbox} />
      <${ServerFigures} server=${server} sessions=${sessions} />
    </article>
  `;
}

function Sessions({ sessions, servers }) {
  const emptyText = t("A session opens when a client first uses a server.");
  const content = sessions.length
    ? html`<${SessionTable} sessions=${sessions} servers=${servers} />`
    : html`<${Empty} title=${t("Nothing is running")} text=${emptyText} />`;

  return html`
    <section aria-label=${t("Sessions")}>
      <h2>${t("Sessions")}</h2>
      <p class="muted">
        ${t("A session is one sandbox. Servers in the same one share its limits, but not their files or keys.")}
      </p>
      ${content}
    </section>
  `;
}

function SessionTable({ sessions, servers }) {
  return html`
    <div class="table" tabindex="0">
      <table>
        <thead>
          <tr>
            <th>${t("Session")}</th>
            <th>${t("Servers")}</th>
            <th>${t("Agent")}</th>
            <th>${t("Network")}</th>
            <th class="number">${t("CPU")}</th>
            <th class="number">${t("Memory")}</th>
          </tr>
        </thead>
        <tbody>
          ${sessions.map((session) => html`<${SessionRow} key=${session.id} session=${session} servers=${servers} />`)}
        </tbody>
      </table>
    </div>
  `;
}

function SessionRow({ session, servers }) {
  const { cpu, memory } = formatUsage([session]);
  const processesByServer = Map.groupBy(session.processes, (process) => process.server);

  const badges = [...processesByServer].map(([name, processes]) => {
    const label = processes.length > 1 ? `${name} × ${processes.length}` : name;
    const isSaved = servers.some((server) => server.name === name);
    if (!isSaved) return html`<${Badge}>${label}<//>`;
    return html`<a class="badge" href=${path`#/servers/${name}`}>${label}</a>`;
  });

  return html`
    <tr>
      <td>
        <span class="code">${session.id}</span>
        ${" "}
        <span class="muted">${session.private ? t("private") : t("shared")}</span>
      </td>
      <td>
        <div class="badges">${badges.length ? badges : html`<span class="muted">${t("Idle")}</span>`}</div>
      </td>
      <td class=${session.agent ? "" : "none"}>${session.agent ?? "–"}</td>
      <td>${describeNetwork(session.network)}</td>
      <td class="number">${cpu}</td>
      <td class="number">${memory}</td>
    </tr>
  `;
}
