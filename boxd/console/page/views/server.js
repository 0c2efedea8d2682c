// The page of one server.

import { useRef, useState } from "preact/hooks";
import { api, parseExactly, path } from "../api.js";
import { t } from "../language.js";
import { announceChange, queueChange, useLoaded } from "../loading.js";
import { ConfirmButton, Empty, Failure, Heading, html, Loading, Tabs, Warnings } from "../parts.js";
import { HeldChanges } from "./changes.js";
import { CallHistory } from "./history.js";
import { PromptList, ResourceList, ToolList } from "./lists.js";
import { ServerLog } from "./logs.js";
import { RefusedHosts } from "./refused.js";
import {
  commandLine,
  EnabledSwitch,
  patchServer,
  Permissions,
  ServerBadges,
  ServerFigures,
  specVersion,
  useSessions,
} from "./status.js";

/**
 * Loads the lists of a server's tools, resources and prompts. Returns what `useLoaded` does, and a function `discover`.
 * The daemon answers from its cache, except for the one load that follows a call of `discover`.
 */
export function useListing(server) {
  const [discoveriesRequested, setDiscoveriesRequested] = useState(0);
  const discoveriesStarted = useRef(0);

  async function load(signal) {
    const mayUseCache = discoveriesStarted.current === discoveriesRequested;
    discoveriesStarted.current = discoveriesRequested;
    if (!server.enabled) return undefined;

    const route = path`servers/${server.name}/discover?cached=${mayUseCache}`;
    try {
      return await api("POST", route, undefined, { signal, parse: parseExactly });
    } finally {
      announceChange();
    }
  }

  const loaded = useLoaded(load, [discoveriesRequested, specVersion(server), server.status.held.join()]);
  return { ...loaded, discover: () => setDiscoveriesRequested((count) => count + 1) };
}

export function ServerView({ server, tab = "tools" }) {
  const { name, status } = server;
  const listing = useListing(server);
  const sessions = useSessions();

  async function allowHost(entry) {
    const { box } = await api("GET", path`servers/${name}`);
    // If the spec has no list of hosts, the server may have one from its profile, and those hosts must stay allowed.
    const allowedHosts = [box.network, status.sandbox?.network].find(Array.isArray) ?? [];
    await patchServer(name, { box: { network: [...allowedHosts, entry] } });
  }

  // The user can cut a listing short by using a switch. That is no failure, and the next listing is on its way.
  const listingError = listing.error?.code === "stopped" ? undefined : listing.error;
  return html`
    <${ServerHeading} server=${server} listing=${listing} />
    <div class="columns">
      <div class="stack">
        <${Failure} error=${status.state === "failed" ? status.error : listingError} showsPhase />
        <${Warnings} texts=${status.warnings} />
        <${RefusedHosts} refusals=${status.refused} allowHost=${allowHost} />
        ${status.held.length > 0 && html`<${HeldChanges} server=${server} lists=${listing.data} />`}
        <${ServerTabs} serverName=${name} tab=${tab} lists=${listing.data} />
        <${TabContent} tab=${tab} server=${server} listing=${listing} />
      </div>
      <aside class="card stack">
        <${ServerBadges} server=${server} />
        <${ServerFigures} server=${server} sessions=${sessions} />
        <h2>${t("What it is allowed")}</h2>
        <${Permissions} sandbox=${status.sandbox} />
      </aside>
    </div>
  `;
}

function ServerHeading({ server, listing }) {
  const { name } = server;

  async function restart() {
    await api("POST", path`servers/${name}/restart`);
    listing.discover();
  }

  async function remove() {
    await api("DELETE", path`servers/${name}`);
    location.hash = "#/servers";
  }

  return html`
    <${Heading}
      title=${name}
      back=${{ href: "#/servers", label: t("Servers") }}
      text=${html`<span class="code">${commandLine(server)}</span>`}
    >
      <${EnabledSwitch} server=${server} />
      <button disabled=${!server.enabled} aria-busy=${listing.isLoading} onClick=${listing.discover}>
        ${t("Discover")}
      </button>
      <button disabled=${!server.enabled} onClick=${() => queueChange(restart)}>${t("Restart")}</button>
      <a class="button" href=${path`#/servers/${name}/edit`}>${t("Edit")}</a>
      <${ConfirmButton}
        class="danger"
        label=${t("Remove")}
        question=${t("Remove {name}?", { name })}
        text=${describeRemoval(server)}
        onConfirm=${remove}
      />
    <//>
  `;
}

function describeRemoval(server) {
  if (server.url) return t("Its connections close. Its settings, its log and its agents' keys for it are deleted.");
  // A server that keeps no home folder today may have kept one before, so the text always mentions it.
  return t(
    "Its processes stop. Its settings, its log and its agents' keys for it are deleted. The data in its kept home folder is set aside: no later server gets it, and `boxd gc` deletes it.",
  );
}

function ServerTabs({ serverName, tab, lists }) {
  const tabHref = (page) => path`#/servers/${serverName}/${page}`;
  const toolCount = lists && lists.tools.length + lists.disabled.length;
  const resourceCount = lists && lists.resources.length + lists.resourceTemplates.length;
  const tabs = [
    { href: tabHref("tools"), label: t("Tools"), count: toolCount },
    { href: tabHref("resources"), label: t("Resources"), count: resourceCount },
    { href: tabHref("prompts"), label: t("Prompts"), count: lists?.prompts.length },
    { href: tabHref("logs"), label: t("Logs") },
    { href: tabHref("calls"), label: t("Calls") },
  ];
  return html`<${Tabs} label=${serverName} tabs=${tabs} current=${tabHref(tab)} />`;
}

function TabContent({ tab, server, listing }) {
  if (tab === "logs") return html`<${ServerLog} serverName=${server.name} />`;
  if (tab === "calls") return html`<${CallHistory} serverName=${server.name} />`;

  if (!server.enabled) {
    return html`<${Empty} title=${t("This server is off")} text=${t("Switch it on to see what it offers.")} />`;
  }
  if (!listing.data && listing.isLoading) {
    return html`<${Loading}>${t("Asking the server. A first start installs it, which can take minutes.")}<//>`;
  }
  if (!listing.data) {
    const text = t("Its log may tell why. Discover tries again.");
    return html`<${Empty} title=${t("It has not said what it offers")} text=${text} />`;
  }

  if (tab === "resources") return html`<${ResourceList} lists=${listing.data} />`;
  if (tab === "prompts") return html`<${PromptList} lists=${listing.data} />`;
  return html`<${ToolList} server=${server} lists=${listing.data} />`;
}
