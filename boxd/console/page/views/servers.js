// A card for each server, and the sessions that they run in.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { announceChange } from "../loading.js";
import { Badge, Empty, Heading, html, Icon, NoMatch, Search } from "../parts.js";
import { matches, visible } from "../text.js";
import {
  Abilities,
  Badges,
  commandLine,
  Figures,
  networkInWords,
  OnOff,
  specKey,
  usage,
  useSessions,
} from "./status.js";

const NAMES_AT_ONCE = 20;
const counted = new Map();

/** A server's tools are known only once it has run. Each spec is tried once, so that a broken one is left alone. */
function countTools(servers) {
  for (const each of servers) if (each.status.tools !== null) counted.delete(each.name);
  const wanted = servers
    .filter((each) => each.status.tools === null && ["stopped", "warm", "running"].includes(each.status.state))
    .filter((each) => counted.get(each.name) !== specKey(each))
    .slice(0, NAMES_AT_ONCE);
  for (const each of wanted) counted.set(each.name, specKey(each));
  if (wanted.length)
    api("GET", path`tools?wait=0&servers=${wanted.map((each) => each.name)}`).then(announceChange, announceChange);
}

export function ServersView({ servers }) {
  const [query, setQuery] = useState("");
  const sessions = useSessions();
  useEffect(() => countTools(servers), [servers]);
  const shown = servers.filter((each) => matches(query, each.name, commandLine(each)));
  const add = html`
    <a class="button primary" href="#/add/local">
      <${Icon} name="plus" />
      ${t("Add a server")}
    </a>
  `;
  return html`
    <${Heading} title=${t("Servers")}>
      ${
        servers.length > 0 &&
        html`
          <${Search} label=${t("Search servers")} value=${query} set=${setQuery} />
          ${add}
        `
      }
    <//>
    ${
      !servers.length
        ? html`
            <${Empty}
              title=${t("No servers yet")}
              text=${t("Add one by its command or its URL, or bring over those that your editor has.")}
            >
              ${add}
              <a class="button" href="#/add/paste">${t("Paste a config")}</a>
            <//>
          `
        : !shown.length
          ? html`
              <${NoMatch} query=${query} />
            `
          : html`
              <div class="cards">
                ${shown.map(
                  (each) => html`
                    <${Card} key=${each.name} server=${each} sessions=${sessions} />
                  `,
                )}
              </div>
            `
    }
    ${
      sessions &&
      (servers.length > 0 || sessions.length > 0) &&
      html`
        <${Sessions} sessions=${sessions} servers=${servers} />
      `
    }
  `;
}

function Card({ server, sessions }) {
  const { name, status } = server;
  return html`
    <article class="card server ${status.state}" aria-label=${name}>
      <header>
        <h2><a href=${path`#/servers/${name}`}>${name}</a></h2>
        <${OnOff} server=${server} />
      </header>
      <p class="code muted clipped" title=${commandLine(server)}>${commandLine(server)}</p>
      <${Badges} server=${server} />
      ${
        status.state === "failed" &&
        html`
          <p class="problem">${visible(status.error.message)}</p>
        `
      }
      <${Abilities} sandbox=${status.sandbox} />
      <${Figures} server=${server} sessions=${sessions} />
    </article>
  `;
}

function Sessions({ sessions, servers }) {
  function row(session) {
    const [cpu, memory] = usage([session]);
    const inside = [...Map.groupBy(session.processes, (each) => each.server)].map(([name, { length }]) => {
      const label = length > 1 ? `${name} × ${length}` : name;
      const isSaved = servers.some((each) => each.name === name);
      return isSaved
        ? html`
            <a class="badge" href=${path`#/servers/${name}`}>${label}</a>
          `
        : html`
            <${Badge}>${label}<//>
          `;
    });
    return html`
      <tr key=${session.id}>
        <td>
          <span class="code">${session.id}</span>
          ${" "}
          <span class="muted">${session.private ? t("private") : t("shared")}</span>
        </td>
        <td>
          <div class="badges">
            ${
              inside.length
                ? inside
                : html`
                    <span class="muted">${t("Idle")}</span>
                  `
            }
          </div>
        </td>
        <td class=${session.agent ? "" : "none"}>${session.agent ?? "–"}</td>
        <td>${networkInWords(session.network)}</td>
        <td class="number">${cpu}</td>
        <td class="number">${memory}</td>
      </tr>
    `;
  }
  return html`
    <section aria-label=${t("Sessions")}>
      <h2>${t("Sessions")}</h2>
      <p class="muted">
        ${t("A session is one sandbox. Servers in the same one share its limits, but not their files or keys.")}
      </p>
      ${
        sessions.length
          ? html`
              <div class="table" tabindex="0">
                <table>
                  <thead>
                    <tr>
                      ${[t("Session"), t("Servers"), t("Agent"), t("Network")].map(
                        (name) => html`
                          <th>${name}</th>
                        `,
                      )}
                      ${[t("CPU"), t("Memory")].map(
                        (name) => html`
                          <th class="number">${name}</th>
                        `,
                      )}
                    </tr>
                  </thead>
                  <tbody>${sessions.map(row)}</tbody>
                </table>
              </div>
            `
          : html`
              <${Empty}
                title=${t("Nothing is running")}
                text=${t("A session opens when a client first uses a server.")}
              />
            `
      }
    </section>
  `;
}
