// Imports the servers of another client's config. Each is shown with what it would be allowed before any is saved.

import { useEffect, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction, useLoaded } from "../loading.js";
import { Badge, Check, Empty, Failure, html, Input, Select, submitting, Warnings } from "../parts.js";
import { KeyInput } from "./keys.js";
import { Abilities, commandLine } from "./status.js";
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
const PAUSE_MS = 400;
const EXAMPLE = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}';

/** The entry with the hosts that the user has ticked. */
function granted({ spec, sandbox, granted: hosts }) {
  if (!hosts.length || !sandbox || sandbox.remote) return { spec, sandbox };
  const network = [...(Array.isArray(sandbox.network) ? sandbox.network : []), ...hosts];
  return { spec: { ...spec, box: { ...spec.box, network } }, sandbox: { ...sandbox, network } };
}

/** It differs whenever what would be saved does. */
const versionOf = (entry) => JSON.stringify(granted(entry).spec);

export function Paste() {
  const [form, setForm] = useState({ text: "", client: "", workspace: "" });
  const [values, setValues] = useState(new Map());
  const [asked, setAsked] = useState(null);
  const [choices, setChoices] = useState(new Map());
  // By name, the version of each entry that was last saved from here.
  const [imported, setImported] = useState(new Map());
  const saving = useAction();
  const bind = (key) => ({ value: form[key], set: (value) => setForm((had) => ({ ...had, [key]: value })) });
  const given = Object.fromEntries([...values].filter(([, value]) => value));
  const body = {
    text: form.text,
    client: form.client || null,
    workspace: form.workspace.trim() || null,
    values: given,
  };
  const version = JSON.stringify(body);

  // Once it has been read, the preview follows the form. Nothing can be imported while it is behind.
  useEffect(() => {
    const timer = asked && setTimeout(() => setAsked(body), PAUSE_MS);
    return () => clearTimeout(timer);
  }, [version]);
  const read = async (signal) =>
    asked && { ...(await api("POST", "drafts/read", asked, { signal })), version: JSON.stringify(asked) };
  const { data, error, isLoading } = useLoaded(read, [asked]);
  const isCurrent = data?.version === version;

  // A tick is for what the entry asked when it was ticked.
  const keyOf = (entry) => JSON.stringify([entry.name, entry.asks]);
  const update = (entry, changes) =>
    setChoices((had) => new Map(had).set(keyOf(entry), { ...had.get(keyOf(entry)), ...changes }));
  const entries = (data && !error ? data.servers : []).map((entry) => {
    const chosen = { granted: [], isChosen: !entry.exists && !entry.asks.length, ...choices.get(keyOf(entry)) };
    const current = versionOf({ ...entry, ...chosen });
    const isSaved = !entry.error && imported.get(entry.name) === current;
    return {
      ...entry,
      ...chosen,
      isSaved,
      exists: entry.exists || imported.has(entry.name),
      isChosen: chosen.isChosen && !entry.error && !isSaved,
      failure: chosen.triedVersion === current ? chosen.failure : null,
    };
  });

  async function save() {
    let areAllSaved = entries.every((entry) => entry.isChosen || entry.isSaved);
    for (const entry of entries.filter((each) => each.isChosen)) {
      const onlyNew = !entry.exists;
      const failure = await api("PUT", path`servers/${entry.name}`, granted(entry).spec, { onlyNew }).then(
        () => null,
        (cause) => cause,
      );
      // The tick stays, so that a correction of the entry is ready to be imported.
      update(entry, { isChosen: true, failure, triedVersion: versionOf(entry) });
      if (!failure) setImported((had) => new Map(had).set(entry.name, versionOf(entry)));
      areAllSaved &&= !failure;
    }
    if (areAllSaved) location.hash = "#/servers";
  }

  const variables = [...new Set(data?.servers.flatMap((entry) => entry.variables))];
  const count = entries.filter((entry) => entry.isChosen).length;
  return html`
    <div class="halves">
      <form class="card stack" onSubmit=${submitting(() => setAsked(body))}>
        <${Input}
          label=${t("Config")}
          hint=${t("The MCP config of Claude, Cursor, VS Code or another client, or a snippet from a README.")}
          class="code tall"
          rows="12"
          required
          placeholder=${EXAMPLE}
          ...${bind("text")}
        />
        <div class="pairs">
          <${Select} label=${t("Client")} options=${[["", t("Work it out")], ...CLIENTS]} ...${bind("client")} />
          <${Input} label=${t("Folder that it has open")} class="code" ...${bind("workspace")} />
        </div>
        ${
          variables.length > 0 &&
          html`
            <fieldset class="stack tight">
              <legend>${t("Values that the config asks for")}</legend>
              ${variables.map(
                (name) => html`
                  <${KeyInput}
                    key=${name}
                    label=${name}
                    value=${values.get(name) ?? ""}
                    set=${(value) => setValues(new Map(values).set(name, value))}
                  />
                `,
              )}
            </fieldset>
          `
        }
        <${Failure} error=${error} />
        <div class="actions"><button class=${count ? "" : "primary"} aria-busy=${isLoading}>${t("Read")}</button></div>
      </form>
      <div class="stack">
        ${entries.map(
          (entry, index) => html`
            <${Entry}
              key=${index + entry.name}
              entry=${entry}
              isCurrent=${isCurrent}
              update=${(changes) => update(entry, changes)}
            />
          `,
        )}
        ${
          entries.length
            ? html`
                <div class="actions">
                  <button
                    class="primary"
                    disabled=${!count || !isCurrent}
                    aria-busy=${saving.isBusy}
                    onClick=${() => saving.run(save)}
                  >
                    ${t("Import {count}", { count })}
                  </button>
                </div>
              `
            : html`
                <${Empty}
                  title=${t("Its servers show here")}
                  text=${t("You see what each would be allowed before any is saved.")}
                />
              `
        }
      </div>
    </div>
  `;
}

function Entry({ entry, isCurrent, update }) {
  const { spec, sandbox } = granted(entry);
  const trial = useTrial(JSON.stringify(spec));
  const mayTest = isCurrent && (entry.isChosen || entry.isSaved || !entry.asks.length);
  const keys = Object.keys({ ...spec?.env, ...spec?.headers });
  const grant = (host, isOn) =>
    update({ granted: [...entry.granted.filter((each) => each !== host), ...(isOn ? [host] : [])] });
  function allow(host) {
    grant(host, true);
    trial.forget(host);
  }
  const hostName = (host) => (host === "*" ? t("any public host") : host);
  return html`
    <article class="card stack tight" aria-label=${entry.name}>
      <header>
        <${Check}
          label=${html`
            <b>${entry.name}</b>
          `}
          value=${entry.isChosen}
          disabled=${Boolean(entry.error) || entry.isSaved}
          set=${(isChosen) => update({ isChosen })}
        />
        <div class="actions">
          ${
            spec?.trusted &&
            html`
              <${Badge} tone="warn">${t("Trusted")}<//>
            `
          }
          ${
            spec?.enabled === false &&
            html`
              <${Badge}>${t("Off")}<//>
            `
          }
          ${
            entry.isSaved
              ? html`
                  <${Badge} tone="good">${t("Imported")}<//>
                `
              : entry.exists &&
                html`
                  <${Badge} tone="warn">${t("Replaces a saved server")}<//>
                `
          }
          ${
            !entry.error &&
            html`
              <button class="small" disabled=${!mayTest} onClick=${() => trial.start(() => spec)}>${t("Test")}</button>
            `
          }
        </div>
      </header>
      ${
        spec &&
        html`
          <p class="code muted">${commandLine(spec)}</p>
        `
      }
      ${
        keys.length > 0 &&
        html`
          <div class="badges">
            ${keys.map(
              (key) => html`
                <${Badge} tone="code">${key}<//>
              `,
            )}
          </div>
        `
      }
      ${
        sandbox &&
        html`
          <${Abilities} sandbox=${sandbox} />
        `
      }
      ${[...new Set([...entry.hosts, ...entry.granted])].map(
        (host) => html`
          <${Check}
            label=${t("Let it reach {host}", { host: hostName(host) })}
            value=${entry.granted.includes(host)}
            set=${(isOn) => grant(host, isOn)}
          />
        `,
      )}
      <${Warnings} texts=${[...entry.asks, ...entry.notes]} />
      <${Failure} error=${entry.error ?? entry.failure} />
    </article>
    ${
      trial.state &&
      html`
        <${Trial} trial=${trial} isRemote=${Boolean(spec?.url)} allow=${allow} />
      `
    }
  `;
}
