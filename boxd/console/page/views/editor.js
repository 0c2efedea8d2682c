// Adding a server, and editing one.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { api, path } from "../api.js";
import { t } from "../language.js";
import { afterChanges, useAction, useLoaded } from "../loading.js";
import {
  Check,
  Choice,
  Failure,
  Field,
  Heading,
  html,
  Icon,
  Input,
  Prose,
  Select,
  submitting,
  Tabs,
} from "../parts.js";
import { draftOf, patchOf, specOf } from "./draft.js";
import { ExactText, piecesOf, Word } from "./keys.js";
import { Paste } from "./paste.js";
import { patchServer } from "./status.js";
import { Trial, useTrial } from "./trial.js";

export function AddView({ kind = "local", daemon }) {
  // Held here, so that a look at another tab loses nothing. With `deny`, the hosts that it asks for are listed.
  const [draft, setDraft] = useState({ ...draftOf({}), network: "deny" });
  const tabs = [
    ["#/add/local", t("Local")],
    ["#/add/remote", t("Remote")],
    ["#/add/paste", t("Paste a config")],
  ];
  return html`
    <${Heading} title=${t("Add a server")} back=${["#/servers", t("Servers")]} />
    <${Tabs} label=${t("Add a server")} tabs=${tabs} current=${`#/add/${kind}`} />
    <div hidden=${kind !== "paste"}><${Paste} /></div>
    ${
      kind !== "paste" &&
      html`
        <${Editor} key=${kind} draft=${draft} setDraft=${setDraft} isRemote=${kind === "remote"} daemon=${daemon} />
      `
    }
  `;
}

export function EditView({ server, daemon }) {
  const load = () => afterChanges().then(() => api("GET", path`servers/${server.name}`));
  const { data, error } = useLoaded(load, []);
  return html`
    <${Heading}
      title=${t("Edit {name}", server)}
      text=${t("Saving a change stops its processes.")}
      back=${[path`#/servers/${server.name}`, server.name]}
    />
    <${Failure} error=${error} />
    ${
      data &&
      html`
        <${SavedEditor} server=${data} daemon=${daemon} />
      `
    }
  `;
}

function SavedEditor({ server, daemon }) {
  const [draft, setDraft] = useState(() => draftOf(server));
  return html`
    <${Editor}
      draft=${draft}
      setDraft=${setDraft}
      isRemote=${Boolean(server.url)}
      daemon=${daemon}
      saved=${server.name}
    />
  `;
}

function Editor({ draft, setDraft, isRemote, daemon, saved }) {
  const [saving, trial] = [useAction(), useTrial(JSON.stringify({ ...draft, name: "" }))];
  const bind = (key) => ({ value: draft[key], set: (value) => setDraft((had) => ({ ...had, [key]: value })) });
  async function save() {
    const { name } = await (saved
      ? patchServer(saved, patchOf(draft, isRemote))
      : api("PUT", path`servers/${draft.name.trim()}`, specOf(draft, isRemote), { onlyNew: true }));
    location.hash = path`#/servers/${name}`;
  }
  function allow(entry) {
    setDraft((had) => ({
      ...had,
      network: "hosts",
      hosts: `${had.network === "hosts" ? had.hosts : ""}\n${entry}`.trim(),
    }));
    trial.forget(entry);
  }
  const nameHint = t("Up to 64 letters, digits, dots, dashes and underscores.");
  return html`
    <div class="halves">
      <form class="card stack" onSubmit=${submitting(() => saving.run(save))}>
        ${
          !saved &&
          html`
            <${Input}
              label=${t("Name")}
              hint=${nameHint}
              required
              pattern=${"\\s*(?!\\.)[\\p{L}\\p{M}\\p{N}._\\-]{1,64}\\s*"}
              ...${bind("name")}
            />
          `
        }
        <${isRemote ? Remote : Local} bind=${bind} daemon=${daemon} />
        <${More} bind=${bind} daemon=${daemon} isRemote=${isRemote} />
        <${Failure} error=${saving.error} />
        <div class="actions">
          <button type="button" onClick=${() => trial.start(() => specOf(draft, isRemote), saved)}>${t("Test")}</button>
          <button class="primary" aria-busy=${saving.isBusy}>${t("Save")}</button>
        </div>
      </form>
      <${Trial} trial=${trial} isRemote=${isRemote} allow=${allow} />
    </div>
  `;
}

const keysHint = () => t("Values are never shown again. `${secret:NAME}` stands for a stored secret.");

function Address({ value: pieces, set }) {
  const withoutKeys = pieces.map((piece) => (piece.isStored ? "" : piece.text)).join("");
  return html`
    <${Field} label="URL" hint=${t("Streamable HTTP or SSE. No sandbox holds a remote server.")}>
      ${(own) => html`
        <${Word} label="URL" required placeholder="https://example.com/mcp" value=${pieces} set=${set} ...${own} />
        ${
          pieces.some((piece) => piece.isStored) &&
          html`
            <button type="button" class="link" onClick=${() => set(piecesOf(withoutKeys))}>
              ${t("Remove the stored key")}
            </button>
          `
        }
      `}
    <//>
  `;
}

const Remote = ({ bind }) => html`
  <${Address} ...${bind("url")} />
  <${Pairs} label=${t("Headers")} add=${t("Add a header")} example="Authorization" ...${bind("headers")} />
`;

function Local({ bind, daemon }) {
  const network = bind("network");
  const networks = [
    [
      network.value === "off" ? "off" : "deny",
      t("None"),
      network.value === "off" ? "" : t("What it asks for is listed"),
    ],
    ["hosts", t("Some hosts"), t("Only those that you name")],
    ["on", t("Everything"), t("Your own network too")],
    ["", t("Default"), t("As its profile says")],
  ];
  const roots = daemon.allowed_mount_roots;
  const where = roots.length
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
    <${Rows}
      label=${t("Arguments")}
      hint=${t("One in each row, without quotes. Enter adds a row below.")}
      add=${t("Add an argument")}
      blank=${{ pieces: piecesOf(""), isNew: true }}
      ...${bind("args")}
    >
      ${(row, set, index, insert) => html`
        <${Word}
          label=${t("Argument {number}", { number: index + 1 })}
          value=${row.pieces}
          set=${(pieces) => set({ pieces })}
          onEnter=${() => insert(index + 1)}
        />
      `}
    <//>
    <${Pairs} label=${t("Environment")} add=${t("Add a variable")} example="API_KEY" ...${bind("env")} />
    <${Choice} label=${t("Network")} options=${networks} ...${network} />
    ${
      network.value === "hosts" &&
      html`
        <${Input}
          label=${t("Hosts")}
          hint=${t("One on each line, like `api.example.com`, `*.example.com` or `db:5432`.")}
          class="code"
          rows="2"
          ...${bind("hosts")}
        />
      `
    }
    <${Input}
      label=${t("Project folder")}
      hint=${`${t("Only for a server whose code is on this machine.")} ${where}`}
      class="code"
      ...${bind("project")}
    />
    <${Rows}
      label=${t("Data folders")}
      add=${t("Add a folder")}
      blank=${{ source: "", mode: "ro" }}
      ...${bind("mounts")}
    >
      ${(row, set) => html`
        <input
          class="code"
          aria-label=${t("Folder")}
          placeholder="/srv/docs"
          value=${row.source}
          onInput=${(event) => set({ source: event.target.value })}
        />
        <${Check}
          label=${t("Writable")}
          value=${row.mode === "rw"}
          set=${(isOn) => set({ mode: isOn ? "rw" : "ro" })}
        />
      `}
    <//>
  `;
}

function More({ bind, daemon, isRemote }) {
  const profiles = [["", t("Default")], ...daemon.profiles.map((name) => [name, name])];
  const profileDefaults = daemon.profile_defaults[bind("profile").value || daemon.default_profile];
  function chooseProfile(name) {
    bind("profile").set(name);
    if (name && bind("network").value === "deny") bind("network").set(""); // Or the profile's own would be overruled.
  }
  return html`
    <details>
      <summary>${t("More options")}</summary>
      <div class="stack">
        <div class="pairs">
          <${Select} label=${t("Profile")} options=${profiles} value=${bind("profile").value} set=${chooseProfile} />
          <${Input} label=${t("Startup timeout (seconds)")} type="number" step="any" ...${bind("timeout")} />
          ${
            !isRemote &&
            html`
              <${Input} label=${t("Memory (MB)")} type="number" ...${bind("memory")} />
              <${Input} label=${t("Warm processes")} type="number" placeholder="0" ...${bind("warm")} />
            `
          }
        </div>
        ${
          !isRemote &&
          html`
            ${
              daemon.backend.abilities.images &&
              html`
                <${Input} label=${t("Image")} class="code" placeholder="python:3.13-slim" ...${bind("image")} />
              `
            }
            <${Check}
              label=${t("Let it change its project")}
              hint=${t("Otherwise it sees a read-only copy")}
              ...${bind("isLive")}
            />
            <${Check}
              label=${t("Keep its home folder between starts")}
              value=${bind("persists").value ?? profileDefaults?.persist}
              set=${bind("persists").set}
            />
          `
        }
        <${Check}
          label=${t("Share one process among clients")}
          hint=${t("They then share its state")}
          ...${bind("isShared")}
        />
        <${Check}
          label=${t("Trusted")}
          hint=${t("Changed tool definitions are accepted without asking")}
          ...${bind("isTrusted")}
        />
      </div>
    </details>
  `;
}

const Pairs = ({ example, ...rest }) => html`
  <${Rows} blank=${{ key: "", value: "" }} hint=${keysHint()} ...${rest}>
    ${(row, set) => html`
      <input
        class="code"
        aria-label=${t("Key")}
        placeholder=${example}
        spellcheck=${false}
        value=${row.key}
        onInput=${(event) => set({ key: event.target.value })}
      />
      <${ExactText}
        aria-label=${t("Value")}
        isStored=${row.key.trim() === row.storedAs}
        value=${row.value}
        set=${(value) => set({ value })}
      />
    `}
  <//>
`;

/** `children` is given a row, a function that changes it, its index, and a function that adds a row at an index. */
function Rows({ label, hint, add, blank, value: rows, set, children }) {
  const fieldset = useRef(null);
  const added = useRef(null);
  function insert(index) {
    added.current = index;
    set(rows.toSpliced(index, 0, blank));
  }
  useLayoutEffect(() => {
    if (added.current === null) return;
    fieldset.current.querySelectorAll(".row")[added.current].querySelector("input, textarea").focus();
    added.current = null;
  }, [rows]);
  function remove({ currentTarget }, index) {
    currentTarget.closest("fieldset").querySelector(".link").focus();
    set(rows.toSpliced(index, 1));
  }
  return html`
    <fieldset class="stack tight" ref=${fieldset}>
      <legend>${label}</legend>
      ${rows.map(
        (row, index) => html`
          <div class="row">
            ${children(row, (changes) => set(rows.with(index, { ...row, ...changes })), index, insert)}
            <button type="button" class="quiet" aria-label=${t("Remove")} onClick=${(event) => remove(event, index)}>
              <${Icon} name="cross" />
            </button>
          </div>
        `,
      )}
      ${
        hint &&
        rows.length > 0 &&
        html`
          <p class="hint"><${Prose} text=${hint} /></p>
        `
      }
      <button type="button" class="link" onClick=${() => insert(rows.length)}>
        <${Icon} name="plus" />
        ${add}
      </button>
    </fieldset>
  `;
}
