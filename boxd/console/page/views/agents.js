// The agents: which servers each has, and where its clients connect.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { change, useAction, useLoaded } from "../loading.js";
import {
  Badge,
  Choice,
  Confirmed,
  Copyable,
  Empty,
  Failure,
  Heading,
  html,
  NoMatch,
  Pending,
  Prose,
  Search,
  submitting,
  Switch,
} from "../parts.js";
import { matches } from "../text.js";
import { State } from "./status.js";

const SHOWN_AGENTS = 200;

const modes = () => [
  ["manual", t("Manual"), t("The servers that you bind")],
  ["auto", t("Auto"), t("Every server that is on")],
  ["disabled", t("Disabled"), t("No servers")],
];

export function AgentsView({ name, servers, daemon }) {
  const { data, error } = useLoaded((signal) => api("GET", "agents", undefined, { signal }), [], { poll: true });
  const [query, setQuery] = useState("");
  const heading = html`
    <${Heading} title=${t("Agents")} text=${t("An agent is the choice of servers that one assistant sees.")}>
      <${NewAgent} />
    <//>
  `;
  if (!data)
    return html`
      ${heading}
      <${Pending} error=${error} />
    `;
  if (!data.agents.length) {
    return html`
      ${heading}
      <${Empty}
        title=${t("No agents yet")}
        text=${t("Name one above, then bind its servers. Agents never share a process, so each can be a tenant.")}
      />
    `;
  }
  const current = name ? data.agents.find((each) => each.name === name) : data.agents[0];
  const shown = data.agents.filter((each) => matches(query, each.name));
  const link = (agent) => html`
    <a key=${agent.name} href=${path`#/agents/${agent.name}`} aria-current=${agent === current ? "page" : undefined}>
      <span class="clipped">${agent.name}</span>
      <small>${modes().find(([mode]) => mode === agent.mode)[1]}</small>
    </a>
  `;
  return html`
    ${heading}
    <div class="sidebar">
      <div class="stack tight">
        <${Search} label=${t("Search agents")} value=${query} set=${setQuery} />
        <nav class="menu" aria-label=${t("Agents")}>${shown.slice(0, SHOWN_AGENTS).map(link)}</nav>
        ${
          shown.length > SHOWN_AGENTS &&
          html`
            <p class="muted">${t("Search to find the others.")}</p>
          `
        }
        ${
          !shown.length &&
          html`
            <${NoMatch} query=${query} />
          `
        }
      </div>
      ${
        current
          ? html`
              <${Agent} key=${current.name} agent=${current} servers=${servers} daemon=${daemon} />
            `
          : html`
              <${Empty} title=${t("Choose an agent")} />
            `
      }
    </div>
  `;
}

function NewAgent() {
  const [name, setName] = useState("");
  async function create() {
    const agent = await api("PUT", path`agents/${name.trim()}`, {}, { onlyNew: true });
    setName("");
    location.hash = path`#/agents/${agent.name}`;
  }
  return html`
    <form class="row" onSubmit=${submitting(() => change(create))}>
      <input
        required
        pattern="[^\\/]*[^\\/\\s.][^\\/]*"
        aria-label=${t("New agent's name")}
        placeholder=${t("New agent's name")}
        value=${name}
        onInput=${(event) => setName(event.target.value)}
      />
      <button class="primary">${t("Create")}</button>
    </form>
  `;
}

function Agent({ agent, servers, daemon }) {
  const { name } = agent;
  const patch = (changes) => api("PATCH", path`agents/${name}`, changes);
  const [mode, setMode] = useState(agent.mode);
  useEffect(() => setMode(agent.mode), [agent.mode]);
  async function chooseMode(chosen) {
    setMode(chosen);
    if (!(await change(() => patch({ mode: chosen })))) setMode(agent.mode);
  }
  async function remove() {
    await api("DELETE", path`agents/${name}`);
    location.hash = "#/agents";
  }
  return html`
    <section class="card stack" aria-label=${name}>
      <header>
        <h2>${name}</h2>
        <${Confirmed}
          class="danger small"
          question=${t("Remove {name}?", { name })}
          text=${t("Its tokens are revoked, and its keys are deleted. The data that its servers kept for it is set aside: no later agent gets it, and `boxd gc` deletes it.")}
          verb=${t("Remove")}
          act=${remove}
        />
      </header>
      <${Choice} label=${t("Mode")} options=${modes()} value=${mode} set=${chooseMode} />
      <${Bindings} agent=${agent} servers=${servers} patch=${patch} />
      <${Endpoint} name=${name} daemon=${daemon} />
    </section>
  `;
}

function Bindings({ agent, servers, patch }) {
  const [query, setQuery] = useState("");
  const bindings = new Map(Object.entries(agent.servers));
  const shown = servers.filter((each) => matches(query, each.name));
  function row(server) {
    const { name } = server;
    const binding = bindings.get(name);
    const bind = (to) => patch({ servers: { [name]: to } });
    const hasKeys = binding && Object.keys({ ...binding.env, ...binding.headers }).length > 0;
    const look = { class: "small", "aria-label": binding ? t("Unbind {name}", { name }) : t("Bind {name}", { name }) };
    return html`
      <li key=${name} class=${binding || agent.mode === "auto" ? "" : "faint"}>
        <div class="grow badges">
          <a href=${path`#/servers/${name}`}>${name}</a>
          <${State} server=${server} />
          ${
            hasKeys &&
            html`
              <${Badge} tone="info">${t("Own keys")}<//>
            `
          }
        </div>
        <div class="actions">
          ${
            hasKeys
              ? html`
                  <${Confirmed}
                    ...${look}
                    question=${t("Unbind {name}?", { name })}
                    text=${t("The agent's own keys for it are deleted.")}
                    verb=${t("Unbind")}
                    act=${() => bind(null)}
                  />
                `
              : html`
                  <button ...${look} onClick=${() => change(() => bind(binding ? null : { enabled: true }))}>
                    ${binding ? t("Unbind") : t("Bind")}
                  </button>
                `
          }
          ${
            binding &&
            html`
              <${Switch}
                isOn=${binding.enabled}
                label=${t("Use {name}", { name })}
                save=${(enabled) => bind({ enabled })}
              />
            `
          }
        </div>
      </li>
    `;
  }
  if (!servers.length)
    return html`
      <${Empty} title=${t("No servers yet")}><a class="button" href="#/add/local">${t("Add a server")}</a><//>
    `;
  const aside = {
    auto: t("It has every server that is on, whatever is bound here."),
    disabled: t("It has no servers, whatever is bound here."),
  }[agent.mode];
  return html`
    <header>
      <h3>${t("Bound servers: {count}", { count: servers.filter((each) => bindings.has(each.name)).length })}</h3>
      <${Search} label=${t("Search servers")} value=${query} set=${setQuery} />
    </header>
    ${
      aside &&
      html`
        <p class="notice">${aside}</p>
      `
    }
    ${
      shown.length
        ? html`
            <ul class="rows">
              ${shown.map(row)}
            </ul>
          `
        : html`
            <${NoMatch} query=${query} />
          `
    }
  `;
}

/** On loopback this page may be at a port that is the console's alone. */
function baseOf(daemon) {
  const isLocal = ["127.0.0.1", "localhost", "[::1]"].includes(location.hostname);
  return isLocal
    ? daemon.url?.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    : new URL("..", location).href.slice(0, -1);
}

function Endpoint({ name, daemon }) {
  const [token, setToken] = useState(null);
  const creating = useAction();
  async function create() {
    const label = `${[...name].slice(0, 40).join("")}-${Date.now().toString(36)}`;
    setToken(await api("POST", "tokens", { name: label, agent: name }));
  }
  const base = baseOf(daemon);
  const text = base
    ? t("Streamable HTTP. A client sends its token as `Authorization: Bearer`.")
    : t("The daemon has no TCP address for clients. To give it this one, add `{line}` to `{file}` and restart it.", {
        line: 'listen = "127.0.0.1:5410"',
        file: daemon.config,
      });
  return html`
    <div class="stack tight">
      <h3>${t("Endpoint")}</h3>
      <${Copyable} label=${t("Endpoint")} text=${(base ?? "http://127.0.0.1:5410") + path`/v1/agents/${name}/mcp`} />
      <p class=${base ? "hint" : "notice warn"}>
        <span><${Prose} text=${text} /></span>
      </p>
      ${
        token
          ? html`
              <h3>${t("Token")}</h3>
              <${Copyable} label=${t("Token")} text=${token.token} />
              <p class="hint">
                <${Prose}
                  text=${t("Copy it now, as it is not shown again. `boxd token rm {name}` revokes it.", token)}
                />
              </p>
            `
          : html`
              <div class="actions">
                <button aria-busy=${creating.isBusy} onClick=${() => creating.run(create)}>
                  ${t("Create a token for this agent")}
                </button>
              </div>
            `
      }
      <${Failure} error=${creating.error} />
    </div>
  `;
}
