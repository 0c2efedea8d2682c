// The pages for adding a server and for editing one, and the form that they share.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { useAction, useLoaded, waitForQueuedChanges } from "../loading.js";
import {
  Checkbox,
  Failure,
  Field,
  handleSubmit,
  Heading,
  html,
  Icon,
  Input,
  Prose,
  RadioGroup,
  Select,
  Tabs,
} from "../parts.js";
import { draftToPatch, draftToSpec, serverToDraft } from "./draft.js";
import { ExactInput, PiecesInput, splitIntoPieces } from "./keys.js";
import { PasteImport } from "./paste.js";
import { patchServer } from "./status.js";
import { Trial, useTrial } from "./trial.js";

const NAME_PATTERN = String.raw`\s*(?!\.)[\p{L}\p{M}\p{N}._\-]{1,64}\s*`;

/** The page for adding a server. `kind` is its tab: "local", "remote" or "paste". */
export function AddView({ kind = "local", daemon }) {
  // The draft is kept here, and the paste tab is only hidden, so that looking at another tab loses nothing.
  // A new server starts with the network "deny", under which the hosts that it asks for are listed.
  const [draft, setDraft] = useState({ ...serverToDraft({}), network: "deny" });
  const tabs = [
    { href: "#/add/local", label: t("Local") },
    { href: "#/add/remote", label: t("Remote") },
    { href: "#/add/paste", label: t("Paste a config") },
  ];
  const editor = html`
    <${Editor} key=${kind} draft=${draft} setDraft=${setDraft} isRemote=${kind === "remote"} daemon=${daemon} />
  `;

  return html`
    <${Heading} title=${t("Add a server")} back=${{ href: "#/servers", label: t("Servers") }} />
    <${Tabs} label=${t("Add a server")} tabs=${tabs} current=${`#/add/${kind}`} />
    <div hidden=${kind !== "paste"}><${PasteImport} /></div>
    ${kind !== "paste" && editor}
  `;
}

/** The page for editing a saved server. */
export function EditView({ server, daemon }) {
  const { name } = server;

  async function loadLatest() {
    await waitForQueuedChanges();
    return api("GET", path`servers/${name}`);
  }
  const { data, error } = useLoaded(loadLatest, []);

  return html`
    <${Heading}
      title=${t("Edit {name}", { name })}
      text=${t("Running calls finish, unless the change takes a key or some access away.")}
      back=${{ href: path`#/servers/${name}`, label: name }}
    />
    <${Failure} error=${error} />
    ${data && html`<${SavedServerEditor} server=${data} daemon=${daemon} />`}
  `;
}

function SavedServerEditor({ server, daemon }) {
  const [draft, setDraft] = useState(() => serverToDraft(server));
  return html`
    <${Editor}
      draft=${draft}
      setDraft=${setDraft}
      isRemote=${Boolean(server.url)}
      daemon=${daemon}
      savedName=${server.name}
    />
  `;
}

/** The form for a draft, beside the result of testing it. `savedName` is undefined for a new server. */
function Editor({ draft, setDraft, isRemote, daemon, savedName }) {
  const saving = useAction();
  // The name makes no difference to a test, so changing it does not make the result outdated.
  const trial = useTrial(JSON.stringify({ ...draft, name: "" }));

  /** Returns the properties that connect a control to one field of the draft. */
  function bind(key) {
    return { value: draft[key], setValue: (value) => setDraft((previous) => ({ ...previous, [key]: value })) };
  }

  async function save() {
    let saved;
    if (savedName) {
      saved = await patchServer(savedName, draftToPatch(draft, isRemote));
    } else {
      saved = await api("PUT", path`servers/${draft.name.trim()}`, draftToSpec(draft, isRemote), { onlyNew: true });
    }
    location.hash = path`#/servers/${saved.name}`;
  }

  function test() {
    trial.start(() => draftToSpec(draft, isRemote), savedName);
  }

  function allowHost(host) {
    setDraft((previous) => {
      const otherHosts = previous.network === "hosts" ? previous.hosts : "";
      return { ...previous, network: "hosts", hosts: `${otherHosts}\n${host}`.trim() };
    });
    trial.markAllowed(host);
  }

  return html`
    <div class="halves">
      <form class="card stack" onSubmit=${handleSubmit(() => saving.run(save))}>
        ${!savedName && html`<${NameField} ...${bind("name")} />`}
        ${isRemote ? html`<${RemoteFields} bind=${bind} />` : html`<${LocalFields} bind=${bind} daemon=${daemon} />`}
        <${MoreOptions} bind=${bind} daemon=${daemon} isRemote=${isRemote} />
        <${Failure} error=${saving.error} />
        <div class="actions">
          <button type="button" onClick=${test}>${t("Test")}</button>
          <button class="primary" aria-busy=${saving.isBusy}>${t("Save")}</button>
        </div>
      </form>
      <${Trial} trial=${trial} isRemote=${isRemote} allowHost=${allowHost} />
    </div>
  `;
}

function NameField({ value, setValue }) {
  return html`
    <${Input}
      label=${t("Name")}
      hint=${t("Up to 64 letters, digits, dots, dashes and underscores.")}
      required
      pattern=${NAME_PATTERN}
      value=${value}
      setValue=${setValue}
    />
  `;
}

function RemoteFields({ bind }) {
  return html`
    <${UrlField} ...${bind("url")} />
    <${KeyValueRows}
      label=${t("Headers")}
      addLabel=${t("Add a header")}
      example="Authorization"
      ...${bind("headers")}
    />
  `;
}

function UrlField({ value: pieces, setValue }) {
  function removeStoredKeys() {
    const visiblePieces = pieces.filter((piece) => !piece.isStored);
    setValue(splitIntoPieces(visiblePieces.map((piece) => piece.text).join("")));
  }

  const hasStoredKey = pieces.some((piece) => piece.isStored);
  const removeButton = html`
    <button type="button" class="link" onClick=${removeStoredKeys}>${t("Remove the stored key")}</button>
  `;
  return html`
    <${Field} label="URL" hint=${t("Streamable HTTP or SSE. No sandbox holds a remote server.")}>
      ${(fieldAttributes) => html`
        <${PiecesInput}
          label="URL"
          required
          placeholder="https://example.com/mcp"
          value=${pieces}
          setValue=${setValue}
          ...${fieldAttributes}
        />
        ${hasStoredKey && removeButton}
      `}
    <//>
  `;
}

function LocalFields({ bind, daemon }) {
  const roots = daemon.allowed_mount_roots;
  const rootsHint = roots.length
    ? t("Folders must be under {roots}.", { roots: roots.join(", ") })
    : t("No folder is allowed yet. Run `boxd allow DIR` first.");

  return html`
    <${Input}
      label=${t("Command")}
      hint=${t("The program, or its whole command line.")}
      class="code"
      placeholder="uvx mcp-server-time"
      ...${bind("command")}
    />
    <${ArgumentRows} ...${bind("args")} />
    <${KeyValueRows} label=${t("Environment")} addLabel=${t("Add a variable")} example="API_KEY" ...${bind("env")} />
    <${NetworkFields} bind=${bind} />
    <${Input}
      label=${t("Project folder")}
      hint=${`${t("Only for a server whose code is on this machine.")} ${rootsHint}`}
      class="code"
      ...${bind("project")}
    />
    <${MountRows} ...${bind("mounts")} />
  `;
}

function NetworkFields({ bind }) {
  const network = bind("network");
  // "off" and "deny" both mean no network. The form offers "off" only to a server that has it already.
  const noNetwork =
    network.value === "off"
      ? { value: "off", label: t("None"), hint: "" }
      : { value: "deny", label: t("None"), hint: t("What it asks for is listed") };
  const options = [
    noNetwork,
    { value: "hosts", label: t("Some hosts"), hint: t("Only those that you name") },
    { value: "on", label: t("Everything"), hint: t("Your own network too") },
    { value: "", label: t("Default"), hint: t("As its profile says") },
  ];

  const hostsInput = html`
    <${Input}
      label=${t("Hosts")}
      hint=${t("One on each line, like `api.example.com`, `*.example.com` or `db:5432`.")}
      class="code"
      rows="2"
      ...${bind("hosts")}
    />
  `;
  return html`
    <${RadioGroup} label=${t("Network")} options=${options} ...${network} />
    ${network.value === "hosts" && hostsInput}
  `;
}

function MoreOptions({ bind, daemon, isRemote }) {
  const profile = bind("profile");
  const network = bind("network");
  const profileOptions = [
    { value: "", label: t("Default") },
    ...daemon.profiles.map((name) => ({ value: name, label: name })),
  ];

  function chooseProfile(name) {
    profile.setValue(name);
    // A new server starts with "deny", which would overrule the network of the chosen profile.
    if (name && network.value === "deny") network.setValue("");
  }

  const localLimits = html`
    <${Input} label=${t("Memory (MB)")} type="number" ...${bind("memory")} />
    <${Input} label=${t("Warm processes")} type="number" placeholder="0" ...${bind("warm")} />
  `;
  return html`
    <details>
      <summary>${t("More options")}</summary>
      <div class="stack">
        <div class="pairs">
          <${Select} label=${t("Profile")} options=${profileOptions} value=${profile.value} setValue=${chooseProfile} />
          <${Input} label=${t("Startup timeout (seconds)")} type="number" step="any" ...${bind("timeout")} />
          ${!isRemote && localLimits}
        </div>
        ${!isRemote && html`<${SandboxOptions} bind=${bind} daemon=${daemon} />`}
        <${Checkbox}
          label=${t("Share one process among clients")}
          hint=${t("They then share its state")}
          ...${bind("isShared")}
        />
        <${Checkbox}
          label=${t("Trusted")}
          hint=${t("Changed tool definitions are accepted without asking")}
          ...${bind("isTrusted")}
        />
      </div>
    </details>
  `;
}

function SandboxOptions({ bind, daemon }) {
  const keepsHome = bind("keepsHome");
  const profileDefaults = daemon.profile_defaults[bind("profile").value || daemon.default_profile];
  const imageInput = html`
    <${Input} label=${t("Image")} class="code" placeholder="python:3.13-slim" ...${bind("image")} />
  `;

  return html`
    ${daemon.backend.abilities.images && imageInput}
    <${Checkbox}
      label=${t("Let it change its project")}
      hint=${t("Otherwise it sees a read-only copy")}
      ...${bind("isProjectWritable")}
    />
    <${Checkbox}
      label=${t("Keep its home folder between starts")}
      value=${keepsHome.value ?? profileDefaults?.persist}
      setValue=${keepsHome.setValue}
    />
  `;
}

function ArgumentRows({ value, setValue }) {
  const renderRow = ({ row, index, update, insertBelow }) => html`
    <${PiecesInput}
      label=${t("Argument {number}", { number: index + 1 })}
      value=${row.pieces}
      setValue=${(pieces) => update({ pieces })}
      onEnter=${insertBelow}
    />
  `;
  return html`
    <${EditableRows}
      label=${t("Arguments")}
      hint=${t("One in each row, without quotes. Enter adds a row below.")}
      addLabel=${t("Add an argument")}
      blankRow=${{ pieces: splitIntoPieces(""), isNew: true }}
      renderRow=${renderRow}
      value=${value}
      setValue=${setValue}
    />
  `;
}

function MountRows({ value, setValue }) {
  const renderRow = ({ row, update }) => html`
    <input
      class="code"
      aria-label=${t("Folder")}
      placeholder="/srv/docs"
      value=${row.source}
      onInput=${(event) => update({ source: event.target.value })}
    />
    <${Checkbox}
      label=${t("Writable")}
      value=${row.mode === "rw"}
      setValue=${(isWritable) => update({ mode: isWritable ? "rw" : "ro" })}
    />
  `;
  return html`
    <${EditableRows}
      label=${t("Data folders")}
      addLabel=${t("Add a folder")}
      blankRow=${{ source: "", mode: "ro" }}
      renderRow=${renderRow}
      value=${value}
      setValue=${setValue}
    />
  `;
}

/** The rows of `env` or `headers`. `example` is the placeholder of a key. */
function KeyValueRows({ example, ...properties }) {
  const renderRow = ({ row, update }) => html`
    <input
      class="code"
      aria-label=${t("Key")}
      placeholder=${example}
      spellcheck=${false}
      value=${row.key}
      onInput=${(event) => update({ key: event.target.value })}
    />
    <${ExactInput}
      aria-label=${t("Value")}
      isStored=${row.key.trim() === row.storedAs}
      value=${row.value}
      setValue=${(value) => update({ value })}
    />
  `;
  return html`
    <${EditableRows}
      hint=${t("Values are never shown again. `${secret:NAME}` stands for a stored secret.")}
      blankRow=${{ key: "", value: "" }}
      renderRow=${renderRow}
      ...${properties}
    />
  `;
}

/**
 * A list whose rows the user can add, change and remove.
 * `renderRow({ row, index, update, insertBelow })` returns the controls of one row.
 */
function EditableRows({ label, hint, addLabel, blankRow, renderRow, value: rows, setValue: setRows }) {
  const fieldset = useRef(null);
  const addButton = useRef(null);
  const indexToFocus = useRef(null);

  useLayoutEffect(() => {
    if (indexToFocus.current === null) return;
    const newRow = fieldset.current.querySelectorAll(".row")[indexToFocus.current];
    newRow.querySelector("input, textarea").focus();
    indexToFocus.current = null;
  }, [rows]);

  function insertAt(index) {
    indexToFocus.current = index;
    setRows(rows.toSpliced(index, 0, blankRow));
  }

  function removeAt(index) {
    addButton.current.focus();
    setRows(rows.toSpliced(index, 1));
  }

  const renderedRows = rows.map((row, index) => {
    const update = (changes) => setRows(rows.with(index, { ...row, ...changes }));
    const insertBelow = () => insertAt(index + 1);
    return html`
      <div class="row">
        ${renderRow({ row, index, update, insertBelow })}
        <button type="button" class="quiet" aria-label=${t("Remove")} onClick=${() => removeAt(index)}>
          <${Icon} name="cross" />
        </button>
      </div>
    `;
  });

  return html`
    <fieldset class="stack tight" ref=${fieldset}>
      <legend>${label}</legend>
      ${renderedRows}
      ${hint && rows.length > 0 && html`<p class="hint"><${Prose} text=${hint} /></p>`}
      <button type="button" class="link" ref=${addButton} onClick=${() => insertAt(rows.length)}>
        <${Icon} name="plus" />
        ${addLabel}
      </button>
    </fieldset>
  `;
}
