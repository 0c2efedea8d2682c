// One server's page.

import { useRef, useState } from "preact/hooks";
import { api, parseExactly, path } from "../api.js";
import { t } from "../language.js";
import { announceChange, change, useLoaded } from "../loading.js";
import { Confirmed, Empty, Failure, Heading, html, Loading, Tabs, Warnings } from "../parts.js";
import { Changes } from "./changes.js";
import { History } from "./history.js";
import { Prompts, Resources, Tools } from "./lists.js";
import { Logs } from "./logs.js";
import { Refused } from "./refused.js";
import { Abilities, Badges, commandLine, Figures, OnOff, patchServer, specKey, useSessions } from "./status.js";

/** The server's lists. Only `discover` has them read afresh. */
export function useLists(server) {
  const [round, setRound] = useState(0);
  const doneRound = useRef(0);
  async function load(signal) {
    const cached = doneRound.current === round;
    doneRound.current = round;
    if (!server.enabled) return undefined;
    return api("POST", path`servers/${server.name}/discover?cached=${cached}`, undefined, {
      signal,
      parse: parseExactly,
    }).finally(announceChange);
  }
  return {
    ...useLoaded(load, [round, specKey(server), server.status.held.join()]),
    discover: () => setRound((had) => had + 1),
  };
}

/** One that keeps no home folder today may have kept one before, so every local server's text speaks of it. */
function removalInWords({ url }) {
  if (url) return t("Its connections close. Its settings, its log and its agents' keys for it are deleted.");
  return t(
    "Its processes stop. Its settings, its log and its agents' keys for it are deleted. The data in its kept home folder is set aside: no later server gets it, and `boxd gc` deletes it.",
  );
}

export function ServerView({ server, tab = "tools" }) {
  const { name, status } = server;
  const lists = useLists(server);
  const sessions = useSessions();
  const found = lists.data;
  const at = (page) => path`#/servers/${name}/${page}`;
  const tabs = [
    [at("tools"), t("Tools"), found && found.tools.length + found.disabled.length],
    [at("resources"), t("Resources"), found && found.resources.length + found.resourceTemplates.length],
    [at("prompts"), t("Prompts"), found?.prompts.length],
    [at("logs"), t("Logs")],
    [at("calls"), t("Calls")],
  ];
  async function remove() {
    await api("DELETE", path`servers/${name}`);
    location.hash = "#/servers";
  }
  async function allow(entry) {
    const { box } = await api("GET", path`servers/${name}`);
    const had = [box.network, status.sandbox?.network].find(Array.isArray) ?? [];
    await patchServer(name, { box: { network: [...had, entry] } });
  }
  // A switch of the user's own can cut a listing short, and the next is then on its way.
  const listError = lists.error?.code === "stopped" ? undefined : lists.error;
  return html`
    <${Heading}
      title=${name}
      back=${["#/servers", t("Servers")]}
      text=${html`
        <span class="code">${commandLine(server)}</span>
      `}
    >
      <${OnOff} server=${server} />
      <button disabled=${!server.enabled} aria-busy=${lists.isLoading} onClick=${lists.discover}>
        ${t("Discover")}
      </button>
      <button
        disabled=${!server.enabled}
        onClick=${() => change(() => api("POST", path`servers/${name}/restart`).then(lists.discover))}
      >
        ${t("Restart")}
      </button>
      <a class="button" href=${at("edit")}>${t("Edit")}</a>
      <${Confirmed}
        class="danger"
        question=${t("Remove {name}?", { name })}
        text=${removalInWords(server)}
        verb=${t("Remove")}
        act=${remove}
      />
    <//>
    <div class="columns">
      <div class="stack">
        <${Failure} error=${status.state === "failed" ? status.error : listError} showsPhase />
        <${Warnings} texts=${status.warnings} />
        <${Refused} refused=${status.refused} allow=${allow} />
        ${
          status.held.length > 0 &&
          html`
            <${Changes} server=${server} round=${found} />
          `
        }
        <${Tabs} label=${name} tabs=${tabs} current=${at(tab)} />
        <${Tab} tab=${tab} server=${server} lists=${lists} />
      </div>
      <aside class="card stack">
        <${Badges} server=${server} />
        <${Figures} server=${server} sessions=${sessions} />
        <h2>${t("What it is allowed")}</h2>
        <${Abilities} sandbox=${status.sandbox} />
      </aside>
    </div>
  `;
}

function Tab({ tab, server, lists }) {
  if (tab === "logs")
    return html`
      <${Logs} name=${server.name} />
    `;
  if (tab === "calls")
    return html`
      <${History} server=${server.name} />
    `;
  if (!server.enabled)
    return html`
      <${Empty} title=${t("This server is off")} text=${t("Switch it on to see what it offers.")} />
    `;
  if (lists.isLoading && !lists.data)
    return html`
      <${Loading}>${t("Asking the server. A first start installs it, which can take minutes.")}<//>
    `;
  if (!lists.data)
    return html`
      <${Empty} title=${t("It has not said what it offers")} text=${t("Its log may tell why. Discover tries again.")} />
    `;
  const List = tab === "resources" ? Resources : tab === "prompts" ? Prompts : Tools;
  return html`
    <${List} server=${server} found=${lists.data} />
  `;
}
