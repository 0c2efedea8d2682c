// Imports the servers of another client's config. Each is shown with what it would be allowed, before any is saved.
//
// The daemon reads the pasted text into a preview, which has an entry for each server. An entry's `asks` are warnings
// that the user should read before importing it, and its `hosts` are those that it seems to need.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction, useLoaded } from "../loading.js";
import { Badge, Checkbox, Empty, Failure, handleSubmit, html, Input, Select, Warnings } from "../parts.js";
import { asList } from "../text.js";
import { KeyField } from "./keys.js";
import { commandLine, hostLabel, Permissions } from "./status.js";
import { Trial, useTrial } from "./trial.js";

const CLIENT_OPTIONS = [
  { value: "", label: t("Work it out") },
  { value: "claude-desktop", label: "Claude Desktop" },
  { value: "claude-code", label: "Claude Code" },
  { value: "cursor", label: "Cursor" },
  { value: "vscode", label: "VS Code" },
  { value: "windsurf", label: "Windsurf" },
  { value: "cline", label: "Cline" },
  { value: "zed", label: "Zed" },
  { value: "codex", label: "Codex" },
  { value: "gemini", label: "Gemini CLI" },
  { value: "opencode", label: "opencode" },
  { value: "librechat", label: "LibreChat" },
  { value: "langbot", label: "LangBot" },
];
const TYPING_PAUSE_MS = 400;
const EXAMPLE_CONFIG = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}';

export function PasteImport() {
  // `values` maps each variable that the config uses to what the user has typed for it.
  const [form, setForm] = useState({ text: "", client: "", workspace: "", values: new Map() });
  const preview = usePreview(form);
  const { entries, updateEntry, importChosen } = useImportChoices(preview.error ? [] : preview.servers);
  const saving = useAction();

  const chosenCount = entries.filter((entry) => entry.isChosen).length;
  const cards = entries.map(
    (entry, index) => html`
      <${EntryCard}
        key=${index + entry.name}
        entry=${entry}
        isUpToDate=${preview.isUpToDate}
        update=${(changes) => updateEntry(entry, changes)}
      />
    `,
  );
  const importButton = html`
    <div class="actions">
      <button
        class="primary"
        disabled=${!chosenCount || !preview.isUpToDate}
        aria-busy=${saving.isBusy}
        onClick=${() => saving.run(importChosen)}
      >
        ${t("Import {count}", { count: chosenCount })}
      </button>
    </div>
  `;
  const placeholderText = t("You see what each would be allowed before any is saved.");
  const placeholder = html`<${Empty} title=${t("Its servers show here")} text=${placeholderText} />`;

  return html`
    <div class="halves">
      <${ConfigForm} form=${form} setForm=${setForm} preview=${preview} isNextStep=${chosenCount === 0} />
      <div class="stack">
        ${cards}
        ${entries.length ? importButton : placeholder}
      </div>
    </div>
  `;
}

/**
 * Has the daemon read the form, first when `read()` is called, and from then on whenever the form changes.
 * `isUpToDate` is false while the preview is of an earlier state of the form. Nothing may be imported then.
 */
function usePreview(form) {
  const filledValues = [...form.values].filter(([, value]) => value);
  const request = {
    text: form.text,
    client: form.client || null,
    workspace: form.workspace.trim() || null,
    values: Object.fromEntries(filledValues),
  };
  const formVersion = JSON.stringify(request);
  const [sentRequest, setSentRequest] = useState(null);
  const read = () => setSentRequest(request);

  useEffect(() => {
    if (!sentRequest) return undefined;
    const timer = setTimeout(read, TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [formVersion]);

  async function load(signal) {
    if (!sentRequest) return null;
    const reply = await api("POST", "drafts/read", sentRequest, { signal });
    return { servers: reply.servers, formVersion: JSON.stringify(sentRequest) };
  }
  const { data, error, isLoading } = useLoaded(load, [sentRequest]);

  return { servers: data?.servers ?? [], error, isLoading, isUpToDate: data?.formVersion === formVersion, read };
}

/** Keeps what the user has chosen for each previewed server, and imports the chosen ones. */
function useImportChoices(previewedServers) {
  const [choices, setChoices] = useState(new Map());
  // This maps the name of each server that was imported from this page to the `specVersion` that was saved.
  const [importedVersions, setImportedVersions] = useState(new Map());

  const entries = previewedServers.map((server) =>
    makeEntry(server, choices.get(choiceKey(server)), importedVersions.get(server.name)),
  );

  function updateEntry(entry, changes) {
    const key = choiceKey(entry);
    setChoices((previous) => new Map(previous).set(key, { ...previous.get(key), ...changes }));
  }

  /** Saves one server, and returns whether that succeeded. */
  async function importEntry(entry) {
    let failure = null;
    try {
      await api("PUT", path`servers/${entry.name}`, withGrantedHosts(entry).spec, { onlyNew: !entry.exists });
    } catch (error) {
      failure = error;
    }

    const version = specVersion(entry);
    // The entry stays chosen, so that once it has been corrected it is ready to be imported again.
    updateEntry(entry, { isChosen: true, failure, triedVersion: version });
    if (failure) return false;

    setImportedVersions((previous) => new Map(previous).set(entry.name, version));
    return true;
  }

  async function importChosen() {
    let areAllSaved = true;
    for (const entry of entries) {
      const isSaved = entry.isChosen ? await importEntry(entry) : entry.isSaved;
      if (!isSaved) areAllSaved = false;
    }
    if (areAllSaved) location.hash = "#/servers";
  }

  return { entries, updateEntry, importChosen };
}

/** Returns the key of the user's choices for a server. They lapse if the server comes to ask for something else. */
function choiceKey(server) {
  return JSON.stringify([server.name, server.asks]);
}

/** Combines a previewed server with the user's choices for it, and with what has been imported already. */
function makeEntry(server, userChoices, importedVersion) {
  const isChosenByDefault = !server.exists && !server.asks.length;
  const entry = { ...server, grantedHosts: [], isChosen: isChosenByDefault, ...userChoices };
  const version = specVersion(entry);
  const isSaved = !server.error && importedVersion === version;

  return {
    ...entry,
    isSaved,
    exists: server.exists || importedVersion !== undefined,
    isChosen: entry.isChosen && !server.error && !isSaved,
    failure: entry.triedVersion === version ? entry.failure : null,
  };
}

/** Returns an entry's `spec` and `sandbox`, with the hosts that the user has granted added to their network. */
function withGrantedHosts({ spec, sandbox, grantedHosts }) {
  if (!grantedHosts.length || !sandbox || sandbox.remote) return { spec, sandbox };

  const network = [...asList(sandbox.network), ...grantedHosts];
  return {
    spec: { ...spec, box: { ...spec.box, network } },
    sandbox: { ...sandbox, network },
  };
}

/** Returns a text that changes whenever the spec that would be saved for an entry does. */
function specVersion(entry) {
  return JSON.stringify(withGrantedHosts(entry).spec);
}

/** The form for the config. With `isNextStep`, its button is the primary one on the page. */
function ConfigForm({ form, setForm, preview, isNextStep }) {
  function bind(key) {
    return { value: form[key], setValue: (value) => setForm((previous) => ({ ...previous, [key]: value })) };
  }

  const variables = [...new Set(preview.servers.flatMap((server) => server.variables))];
  return html`
    <form class="card stack" onSubmit=${handleSubmit(preview.read)}>
      <${Input}
        label=${t("Config")}
        hint=${t("The MCP config of Claude, Cursor, VS Code or another client, or a snippet from a README.")}
        class="code tall"
        rows="12"
        required
        placeholder=${EXAMPLE_CONFIG}
        ...${bind("text")}
      />
      <div class="pairs">
        <${Select} label=${t("Client")} options=${CLIENT_OPTIONS} ...${bind("client")} />
        <${Input} label=${t("Folder that it has open")} class="code" ...${bind("workspace")} />
      </div>
      ${variables.length > 0 && html`<${VariableFields} names=${variables} ...${bind("values")} />`}
      <${Failure} error=${preview.error} />
      <div class="actions">
        <button class=${isNextStep ? "primary" : ""} aria-busy=${preview.isLoading}>${t("Read")}</button>
      </div>
    </form>
  `;
}

function VariableFields({ names, value: values, setValue: setValues }) {
  const fields = names.map(
    (name) => html`
      <${KeyField}
        key=${name}
        label=${name}
        value=${values.get(name) ?? ""}
        setValue=${(value) => setValues(new Map(values).set(name, value))}
      />
    `,
  );
  return html`
    <fieldset class="stack tight">
      <legend>${t("Values that the config asks for")}</legend>
      ${fields}
    </fieldset>
  `;
}

/** One server of the preview, followed by the result of testing it. */
function EntryCard({ entry, isUpToDate, update }) {
  const { spec, sandbox } = withGrantedHosts(entry);
  const trial = useTrial(JSON.stringify(spec));

  function setHostGranted(host, isGranted) {
    const grantedHosts = entry.grantedHosts.filter((other) => other !== host);
    if (isGranted) grantedHosts.push(host);
    update({ grantedHosts });
  }

  function allowHost(host) {
    setHostGranted(host, true);
    trial.markAllowed(host);
  }

  // A test runs the server. If it asks for something, the user must first agree to that by choosing it.
  const mayTest = isUpToDate && (entry.isChosen || entry.isSaved || !entry.asks.length);
  const testButton = html`
    <button class="small" disabled=${!mayTest} onClick=${() => trial.start(() => spec)}>${t("Test")}</button>
  `;
  const keyNames = Object.keys({ ...spec?.env, ...spec?.headers });
  const keyBadges = keyNames.map((key) => html`<${Badge} tone="code">${key}<//>`);
  const hostCheckboxes = [...new Set([...entry.hosts, ...entry.grantedHosts])].map(
    (host) => html`
      <${Checkbox}
        label=${t("Let it reach {host}", { host: hostLabel(host) })}
        value=${entry.grantedHosts.includes(host)}
        setValue=${(isGranted) => setHostGranted(host, isGranted)}
      />
    `,
  );

  return html`
    <article class="card stack tight" aria-label=${entry.name}>
      <header>
        <${Checkbox}
          label=${html`<b>${entry.name}</b>`}
          value=${entry.isChosen}
          disabled=${Boolean(entry.error) || entry.isSaved}
          setValue=${(isChosen) => update({ isChosen })}
        />
        <div class="actions">
          <${EntryBadges} entry=${entry} />
          ${!entry.error && testButton}
        </div>
      </header>
      ${spec && html`<p class="code muted">${commandLine(spec)}</p>`}
      ${keyBadges.length > 0 && html`<div class="badges">${keyBadges}</div>`}
      ${sandbox && html`<${Permissions} sandbox=${sandbox} />`}
      ${hostCheckboxes}
      <${Warnings} texts=${[...entry.asks, ...entry.notes]} />
      <${Failure} error=${entry.error ?? entry.failure} />
    </article>
    ${trial.state && html`<${Trial} trial=${trial} isRemote=${Boolean(spec?.url)} allowHost=${allowHost} />`}
  `;
}

function EntryBadges({ entry }) {
  return html`
    ${entry.spec?.trusted && html`<${Badge} tone="warn">${t("Trusted")}<//>`}
    ${entry.spec?.enabled === false && html`<${Badge}>${t("Off")}<//>`}
    ${entry.isSaved && html`<${Badge} tone="good">${t("Imported")}<//>`}
    ${!entry.isSaved && entry.exists && html`<${Badge} tone="warn">${t("Replaces a saved server")}<//>`}
  `;
}
