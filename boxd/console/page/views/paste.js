// Imports the servers of another client's config. Each is shown with what it would be allowed before any is saved.

import { useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction } from "../loading.js";
import { Badge, Check, Empty, Failure, html, Input, Select, submitting, Warnings } from "../parts.js";
import { Abilities, commandLine } from "./standing.js";
import { Trial, useTrial } from "./trial.js";

const CLIENTS = [
  ["claude-desktop", "Claude Desktop"],
  ["claude-code", "Claude Code"],
  ["cursor", "Cursor"],
  ["vscode", "VS Code"],
  ["windsurf", "Windsurf"],
  ["cline", "Cline"],
  ["zed", "Zed"],
  ["codex", "Codex"],
  ["gemini", "Gemini CLI"],
  ["langbot", "LangBot"],
];
const EXAMPLE = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}';

/** The entry with the hosts that the user has ticked. */
function granted({ spec, sandbox, granted: hosts }) {
  if (!hosts.length) return { spec, sandbox };
  const network = [...(Array.isArray(sandbox.network) ? sandbox.network : []), ...hosts];
  return { spec: { ...spec, box: { ...spec.box, network } }, sandbox: { ...sandbox, network } };
}

export function Paste() {
  const [form, setForm] = useState({ text: "", client: "", workspace: "" });
  const [values, setValues] = useState(new Map());
  const [entries, setEntries] = useState([]);
  const [reading, saving] = [useAction(), useAction()];
  const bind = (key) => ({ value: form[key], set: (value) => setForm((had) => ({ ...had, [key]: value })) });
  const update = (index, changes) => setEntries((had) => had.with(index, { ...had[index], ...changes }));

  async function read() {
    const given = Object.fromEntries([...values].filter(([, value]) => value));
    const body = { text: form.text, client: form.client || null, workspace: form.workspace.trim() || null, values: given };
    const { servers } = await api("POST", "drafts/read", body).catch((error) => {
      setEntries([]);
      throw error;
    });
    setEntries(servers.map((each) => ({ ...each, granted: [], isChosen: !each.error && !each.exists && !each.asks.length })));
  }
  async function save() {
    let areAllSaved = !entries.some((entry) => entry.error);
    for (const [index, entry] of entries.entries()) {
      if (!entry.isChosen) continue;
      const headers = entry.exists ? {} : { "If-None-Match": "*" };
      const failure = await api("PUT", path`servers/${entry.name}`, granted(entry).spec, { headers }).then(
        () => null,
        (error) => error,
      );
      update(index, { failure, isSaved: !failure, isChosen: Boolean(failure) });
      areAllSaved &&= !failure;
    }
    if (areAllSaved) location.hash = "#/servers";
  }

  const variables = [...new Set(entries.flatMap((entry) => entry.variables))];
  const count = entries.filter((entry) => entry.isChosen).length;
  return html`<div class="halves">
    <form class="card stack" onSubmit=${submitting(() => reading.run(read))}>
      <${Input} label=${t("Config")} hint=${t("The MCP config of Claude, Cursor, VS Code or another client, or a snippet from a README.")} class="code tall" rows="12" required placeholder=${EXAMPLE} ...${bind("text")} />
      <div class="pairs">
        <${Select} label=${t("Client")} options=${[["", t("Work it out")], ...CLIENTS]} ...${bind("client")} />
        <${Input} label=${t("Folder that it has open")} class="code" ...${bind("workspace")} />
      </div>
      ${variables.length > 0 &&
      html`<fieldset class="stack tight">
        <legend>${t("Values that the config asks for")}</legend>
        ${variables.map((name) => html`<${Input} key=${name} label=${name} class="code" value=${values.get(name) ?? ""} set=${(value) => setValues(new Map(values).set(name, value))} />`)}
      </fieldset>`}
      <${Failure} error=${reading.error} />
      <div class="actions"><button class=${count ? "" : "primary"} aria-busy=${reading.isBusy}>${t("Read")}</button></div>
    </form>
    <div class="stack">
      ${entries.map((entry, index) => html`<${Entry} key=${index + JSON.stringify(entry.spec)} entry=${entry} update=${(changes) => update(index, changes)} />`)}
      ${entries.length
        ? html`<div class="actions">
            <button class="primary" disabled=${!count || saving.isBusy} onClick=${() => saving.run(save)}>${t("Import {count}", { count })}</button>
          </div>`
        : html`<${Empty} title=${t("Its servers show here")} text=${t("You see what each would be allowed before any is saved.")} />`}
    </div>
  </div>`;
}

function Entry({ entry, update }) {
  const trial = useTrial();
  const { spec, sandbox } = granted(entry);
  const grant = (host, isOn) => update({ granted: [...entry.granted.filter((each) => each !== host), ...(isOn ? [host] : [])] });
  function allow(host) {
    grant(host, true);
    trial.forget(host);
  }
  const hostName = (host) => (host === "*" ? t("any public host") : host);
  return html`<article class="card stack tight" aria-label=${entry.name}>
      <header>
        <${Check} label=${html`<b>${entry.name}</b>`} value=${entry.isChosen} disabled=${Boolean(entry.error || entry.isSaved)} set=${(isChosen) => update({ isChosen })} />
        <div class="actions">
          ${spec?.trusted && html`<${Badge} tone="warn">${t("Trusted")}<//>`}
          ${spec?.enabled === false && html`<${Badge}>${t("Off")}<//>`}
          ${entry.isSaved ? html`<${Badge} tone="good">${t("Imported")}<//>` : entry.exists && html`<${Badge} tone="warn">${t("Replaces a saved server")}<//>`}
          ${!entry.error && html`<button class="small" onClick=${() => trial.start(() => spec)}>${t("Test")}</button>`}
        </div>
      </header>
      ${spec && html`<p class="code muted">${commandLine(spec)}</p>`}
      ${sandbox && html`<${Abilities} sandbox=${sandbox} />`}
      ${[...new Set([...entry.hosts, ...entry.granted])].map(
        (host) => html`<${Check} label=${t("Let it reach {host}", { host: hostName(host) })} value=${entry.granted.includes(host)} set=${(isOn) => grant(host, isOn)} />`,
      )}
      <${Warnings} texts=${[...entry.asks, ...entry.notes]} />
      <${Failure} error=${entry.error ?? entry.failure} />
    </article>
    ${trial.state && html`<${Trial} trial=${trial} isRemote=${Boolean(spec.url)} allow=${allow} />`}`;
}
