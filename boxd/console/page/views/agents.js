// The page of the agents: which servers each one has, and where its clients connect.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { queueChange, useAction, useLoaded } from "../loading.js";
import {
  Badge,
  ConfirmButton,
  CopyField,
  Empty,
  Failure,
  handleSubmit,
  Heading,
  html,
  NoMatch,
  Pending,
  Prose,
  RadioGroup,
  Search,
  Switch,
} from "../parts.js";
import { matchesQuery } from "../text.js";
import { StateBadge } from "./status.js";

const MAX_LISTED_AGENTS = 200;
// The name of a new token starts with this much of its agent's name.
const TOKEN_PREFIX_CHARS = 40;
const LOOPBACK_HOSTS = ["127.0.0.1", "localhost", "[::1]"];
const SUGGESTED_ADDRESS = "127.0.0.1:5410";

const MODES = [
  { value: "manual", label: t("Manual"), hint: t("The servers that you bind") },
  { value: "auto", label: t("Auto"), hint: t("Every server that is on") },
  { value: "disabled", label: t("Disabled"), hint: t("No servers") },
];
// In these modes, bindings do not decide which servers an agent has.
const MODE_NOTICES = {
  auto: t("It has every server that is on, whatever is bound here."),
  disabled: t("It has no servers, whatever is bound here."),
};

function patchAgent(name, changes) {
  return api("PATCH", path`agents/${name}`, changes);
}

/** The list of agents, beside the one that `name` chooses, or else the first. */
export function AgentsView({ name, servers, daemon }) {
  const { data, error } = useLoaded((signal) => api("GET", "agents", undefined, { signal }), [], { poll: true });

  function renderContent() {
    if (!data) return html`<${Pending} error=${error} />`;
    if (!data.agents.length) {
      const text = t("Name one above, then bind its servers. Agents never share a process, so each can be a tenant.");
      return html`<${Empty} title=${t("No agents yet")} text=${text} />`;
    }

    const current = name ? data.agents.find((agent) => agent.name === name) : data.agents[0];
    const details = current
      ? html`<${AgentCard} key=${current.name} agent=${current} servers=${servers} daemon=${daemon} />`
      : html`<${Empty} title=${t("Choose an agent")} />`;
    return html`
      <div class="sidebar">
        <${AgentMenu} agents=${data.agents} current=${current} />
        ${details}
      </div>
    `;
  }

  return html`
    <${Heading} title=${t("Agents")} text=${t("An agent is the choice of servers that one assistant sees.")}>
      <${NewAgentForm} />
    <//>
    ${renderContent()}
  `;
}

function AgentMenu({ agents, current }) {
  const [query, setQuery] = useState("");
  const matching = agents.filter((agent) => matchesQuery(query, agent.name));

  function renderLink(agent) {
    const mode = MODES.find((option) => option.value === agent.mode);
    return html`
      <a key=${agent.name} href=${path`#/agents/${agent.name}`} aria-current=${agent === current ? "page" : undefined}>
        <span class="clipped">${agent.name}</span>
        <small>${mode.label}</small>
      </a>
    `;
  }

  return html`
    <div class="stack tight">
      <${Search} label=${t("Search agents")} value=${query} setValue=${setQuery} />
      <nav class="menu" aria-label=${t("Agents")}>${matching.slice(0, MAX_LISTED_AGENTS).map(renderLink)}</nav>
      ${matching.length > MAX_LISTED_AGENTS && html`<p class="muted">${t("Search to find the others.")}</p>`}
      ${!matching.length && html`<${NoMatch} query=${query} />`}
    </div>
  `;
}

function NewAgentForm() {
  const [name, setName] = useState("");

  async function create() {
    const agent = await api("PUT", path`agents/${name.trim()}`, {}, { onlyNew: true });
    setName("");
    location.hash = path`#/agents/${agent.name}`;
  }

  // The name goes into a path, so the pattern refuses one that has a slash, or only dots and spaces.
  return html`
    <form class="row" onSubmit=${handleSubmit(() => queueChange(create))}>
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

function AgentCard({ agent, servers, daemon }) {
  const { name } = agent;
  // A choice of mode shows at once, and is undone if saving it fails.
  const [mode, setMode] = useState(agent.mode);
  useEffect(() => setMode(agent.mode), [agent.mode]);

  async function chooseMode(chosen) {
    setMode(chosen);
    const isSaved = await queueChange(() => patchAgent(name, { mode: chosen }));
    if (!isSaved) setMode(agent.mode);
  }

  async function remove() {
    await api("DELETE", path`agents/${name}`);
    location.hash = "#/agents";
  }

  const removalText = t(
    "Its tokens are revoked, and its keys are deleted. The data that its servers kept for it is set aside: no later agent gets it, and `boxd gc` deletes it.",
  );
  return html`
    <section class="card stack" aria-label=${name}>
      <header>
        <h2>${name}</h2>
        <${ConfirmButton}
          class="danger small"
          label=${t("Remove")}
          question=${t("Remove {name}?", { name })}
          text=${removalText}
          onConfirm=${remove}
        />
      </header>
      <${RadioGroup} label=${t("Mode")} options=${MODES} value=${mode} setValue=${chooseMode} />
      <${Bindings} agent=${agent} servers=${servers} />
      <${Endpoint} agentName=${name} daemon=${daemon} />
    </section>
  `;
}

/** The list of all servers, in which each can be bound to the agent. */
function Bindings({ agent, servers }) {
  const [query, setQuery] = useState("");
  if (!servers.length) {
    return html`
      <${Empty} title=${t("No servers yet")}><a class="button" href="#/add/local">${t("Add a server")}</a><//>
    `;
  }

  const bindings = new Map(Object.entries(agent.servers));
  const boundCount = servers.filter((server) => bindings.has(server.name)).length;
  const notice = MODE_NOTICES[agent.mode];
  const matching = servers.filter((server) => matchesQuery(query, server.name));
  const rows = matching.map(
    (server) => html`
      <${BindingRow} key=${server.name} agent=${agent} server=${server} binding=${bindings.get(server.name)} />
    `,
  );

  return html`
    <header>
      <h3>${t("Bound servers: {count}", { count: boundCount })}</h3>
      <${Search} label=${t("Search servers")} value=${query} setValue=${setQuery} />
    </header>
    ${notice && html`<p class="notice">${notice}</p>`}
    ${rows.length ? html`<ul class="rows">${rows}</ul>` : html`<${NoMatch} query=${query} />`}
  `;
}

/** One server in that list. `binding` is undefined if the server is not bound. */
function BindingRow({ agent, server, binding }) {
  const { name } = server;
  const hasOwnKeys = binding && Object.keys({ ...binding.env, ...binding.headers }).length > 0;
  const hasOwnTools = Boolean(binding?.enabled_tools || binding?.disabled_tools?.length);
  const patchBinding = (changes) => patchAgent(agent.name, { servers: { [name]: changes } });
  const setEnabled = (enabled) => patchBinding({ enabled });
  const unbind = () => patchBinding(null);

  function renderButton() {
    if (!binding) {
      const bind = () => queueChange(() => setEnabled(true));
      return html`<button class="small" aria-label=${t("Bind {name}", { name })} onClick=${bind}>${t("Bind")}</button>`;
    }

    const attributes = { class: "small", "aria-label": t("Unbind {name}", { name }) };
    // Without its choice of tools, an agent in the mode `auto` has all of them.
    const losses = [
      hasOwnKeys && t("The agent's own keys for it are deleted."),
      hasOwnTools && t("The agent's own choice of its tools is deleted."),
    ];
    const text = losses.filter(Boolean).join(" ");
    if (!text) return html`<button ...${attributes} onClick=${() => queueChange(unbind)}>${t("Unbind")}</button>`;
    return html`
      <${ConfirmButton}
        ...${attributes}
        label=${t("Unbind")}
        question=${t("Unbind {name}?", { name })}
        text=${text}
        onConfirm=${unbind}
      />
    `;
  }

  return html`
    <li class=${binding || agent.mode === "auto" ? "" : "faint"}>
      <div class="grow badges">
        <a href=${path`#/servers/${name}`}>${name}</a>
        <${StateBadge} server=${server} />
        ${hasOwnKeys && html`<${Badge} tone="info">${t("Own keys")}<//>`}
      </div>
      <div class="actions">
        ${renderButton()}
        ${binding && html`<${Switch} isOn=${binding.enabled} label=${t("Use {name}", { name })} save=${setEnabled} />`}
      </div>
    </li>
  `;
}

/** Returns the URL at which clients reach the daemon, or undefined if it has no TCP address. */
function clientBaseUrl(daemon) {
  // On loopback, this page may be on a port that serves only the console, so its own address is of no use.
  if (LOOPBACK_HOSTS.includes(location.hostname)) {
    return daemon.url?.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:");
  }
  return new URL("..", location).href.replace(/\/$/, "");
}

/** The URL of an agent's MCP endpoint, and a button that creates a token for it. */
function Endpoint({ agentName, daemon }) {
  const baseUrl = clientBaseUrl(daemon);
  const url = (baseUrl ?? `http://${SUGGESTED_ADDRESS}`) + path`/v1/agents/${agentName}/mcp`;
  const explanation = baseUrl
    ? t("Streamable HTTP. A client sends its token as `Authorization: Bearer`.")
    : t("The daemon has no TCP address for clients. To give it this one, add `{line}` to `{file}` and restart it.", {
        line: `listen = "${SUGGESTED_ADDRESS}"`,
        file: daemon.config,
      });

  return html`
    <div class="stack tight">
      <h3>${t("Endpoint")}</h3>
      <${CopyField} label=${t("Endpoint")} text=${url} />
      <p class=${baseUrl ? "hint" : "notice warn"}>
        <span><${Prose} text=${explanation} /></span>
      </p>
      <${NewToken} agentName=${agentName} />
    </div>
  `;
}

/** A button that creates a token for an agent, and is then replaced by that token. */
function NewToken({ agentName }) {
  const [created, setCreated] = useState(null);
  const creating = useAction();

  async function create() {
    const prefix = [...agentName].slice(0, TOKEN_PREFIX_CHARS).join("");
    const name = `${prefix}-${Date.now().toString(36)}`;
    setCreated(await api("POST", "tokens", { name, agent: agentName }));
  }

  if (created) {
    const hint = t("Copy it now, as it is not shown again. `boxd token rm {name}` revokes it.", { name: created.name });
    return html`
      <h3>${t("Token")}</h3>
      <${CopyField} label=${t("Token")} text=${created.token} />
      <p class="hint"><${Prose} text=${hint} /></p>
    `;
  }
  return html`
    <div class="actions">
      <button aria-busy=${creating.isBusy} onClick=${() => creating.run(create)}>
        ${t("Create a token for this agent")}
      </button>
    </div>
    <${Failure} error=${creating.error} />
  `;
}
