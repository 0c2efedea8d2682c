// The page for trying a tool: a form that calls it, and a card for each call.

import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { api, ApiError, parseExactly, path } from "../api.js";
import { t } from "../language.js";
import { announceChange } from "../loading.js";
import { Badge, Checkbox, Empty, Failure, handleSubmit, Heading, html, Input, Loading, TextBlock } from "../parts.js";
import { asList, asText, formatDuration, formatTime, prettyJson, strictlyVisibleText, visibleText } from "../text.js";
import { CallHistory } from "./history.js";
import { Description } from "./lists.js";
import { ArgumentFields, parseJsonField, readArguments, schemaToFields } from "./schema.js";
import { useListing } from "./server.js";

const MAX_CARDS = 10;
// Any further blocks of a result are shown together, as JSON.
const MAX_CONTENT_BLOCKS = 200;
const PLAYABLE_TYPE = /^(?<mimeType>(?<kind>image|audio)\/[\w.+-]+)(;|$)/i;

export function TryView({ server, toolName = "" }) {
  const listing = useListing(server);
  const { calls, startCall } = useCalls(server.name, toolName);
  const tool = server.enabled && listing.data?.tools.find((candidate) => candidate.name === toolName);

  function renderContent() {
    if (tool) {
      return html`
        <div class="halves">
          <${CallForm} tool=${tool} startCall=${startCall} />
          <${CallCards} calls=${calls} />
        </div>
      `;
    }
    if (listing.isLoading) return html`<${Loading} />`;
    if (listing.error) return null;
    return html`<${Empty} title=${t("This tool is switched off, held back or gone")} />`;
  }

  const back = { href: path`#/servers/${server.name}`, label: server.name };
  return html`
    <${Heading} title=${strictlyVisibleText(toolName)} back=${back} />
    <${Failure} error=${listing.error} showsPhase />
    ${renderContent()}
    <section>
      <h2>${t("Recent calls")}</h2>
      <${CallHistory} serverName=${server.name} limit=${20} />
    </section>
  `;
}

/**
 * Keeps the calls that were made from this page, newest first, and cancels those that are running when it is left.
 * A call is `{ args, began, controller }`. Once it has ended it also has `durationMs`, and a `result` or an `error`.
 */
function useCalls(serverName, toolName) {
  const [calls, setCalls] = useState([]);
  const runningControllers = useRef(new Set());
  useEffect(() => () => runningControllers.current.forEach((controller) => controller.abort()), []);

  async function startCall(args) {
    const controller = new AbortController();
    const call = { args, began: Date.now(), controller };
    runningControllers.current.add(controller);
    setCalls((previous) => [call, ...previous].slice(0, MAX_CARDS));

    const ended = { ...call };
    try {
      ended.result = await callTool(serverName, toolName, args, controller.signal);
    } catch (error) {
      ended.error = controller.signal.aborted ? { message: t("You cancelled the call.") } : error;
    }
    ended.durationMs = Date.now() - call.began;

    runningControllers.current.delete(controller);
    setCalls((previous) => previous.map((other) => (other === call ? ended : other)));
    announceChange();
  }

  return { calls, startCall };
}

/** Calls a tool through the catalog, in which it has another name than on its server. */
async function callTool(serverName, toolName, args, signal) {
  const catalog = await api("GET", path`tools?servers=${serverName}&wait=3600`, undefined, { signal });
  const catalogName = Object.keys(catalog.origins).find((name) => catalog.origins[name].tool === toolName);
  if (!catalogName) {
    throw new ApiError(catalog.servers[0]?.error ?? { message: t("This tool is switched off, held back or gone") });
  }

  const body = { name: catalogName, arguments: args };
  return api("POST", path`tools/call?servers=${serverName}`, body, { signal, parse: parseExactly });
}

/** The form for a tool's arguments, which the user can also edit as JSON. */
function CallForm({ tool, startCall }) {
  const fields = useMemo(() => schemaToFields(tool.inputSchema), [tool]);
  const [texts, setTexts] = useState({});
  // The JSON is kept when the user switches back to the fields, until one of those changes.
  const [json, setJson] = useState(null);
  const [isEditingJson, setEditingJson] = useState(false);
  const [error, setError] = useState(null);

  function runAndShowError(work) {
    try {
      work();
      setError(null);
    } catch (cause) {
      setError(cause);
    }
  }

  function setText(key, text) {
    setTexts((previous) => ({ ...previous, [key]: text }));
    setJson(null);
  }

  function switchEditor(toJson) {
    runAndShowError(() => {
      setJson(json ?? prettyJson(readArguments(fields, texts)));
      setEditingJson(toJson);
    });
  }

  function submit() {
    runAndShowError(() => {
      const args = isEditingJson ? parseJsonField(json, t("Arguments")) : readArguments(fields, texts);
      startCall(args);
    });
  }

  function onKeyDown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
  }

  function renderEditor() {
    if (isEditingJson) {
      return html`<${Input} label=${t("Arguments")} class="code" rows="8" value=${json} setValue=${setJson} />`;
    }
    if (!fields.length) return html`<p class="muted">${t("This tool lists no arguments.")}</p>`;
    return html`<${ArgumentFields} fields=${fields} texts=${texts} setText=${setText} />`;
  }

  return html`
    <form class="card stack" onSubmit=${handleSubmit(submit)} onKeyDown=${onKeyDown}>
      <${Description} value=${tool.description} />
      ${renderEditor()}
      <${Failure} error=${error} />
      <div class="actions">
        <button class="primary" title="Ctrl+Enter">${t("Call")}</button>
        <${Checkbox} label=${t("Edit as JSON")} value=${isEditingJson} setValue=${switchEditor} />
      </div>
    </form>
  `;
}

function CallCards({ calls }) {
  const placeholderText = t("This is a real call, so the tool does what it would for a model.");
  return html`
    <div class="stack" aria-live="polite">
      ${calls.map((call) => html`<${CallCard} key=${call.began} call=${call} />`)}
      ${!calls.length && html`<${Empty} title=${t("The result shows here")} text=${placeholderText} />`}
    </div>
  `;
}

function CallCard({ call }) {
  const hasEnded = call.durationMs !== undefined;
  const hasFailed = call.error || call.result?.isError;

  function renderStatus() {
    if (!hasEnded) {
      return html`
        <${Loading}>${t("Calling…")}<//>
        <button class="small" onClick=${() => call.controller.abort()}>${t("Cancel")}</button>
      `;
    }
    return html`
      <${Badge} tone=${hasFailed ? "dot bad" : "dot good"}>${hasFailed ? t("Failed") : t("Done")}<//>
      <span class="muted">${`${formatTime(call.began / 1000)} · ${formatDuration(call.durationMs)}`}</span>
    `;
  }

  return html`
    <article class="card stack tight call" aria-label=${t("Call")}>
      <header>${renderStatus()}</header>
      <h3>${t("Arguments")}</h3>
      <${TextBlock} value=${prettyJson(call.args)} label=${t("Arguments")} />
      ${hasEnded && html`<h3>${hasFailed ? t("Error") : t("Result")}</h3>`}
      <${Failure} error=${call.error} />
      ${call.result && html`<${ToolResult} result=${call.result} />`}
    </article>
  `;
}

function ToolResult({ result }) {
  const content = asList(result.content);
  const hasStructuredContent = result.structuredContent != null;
  if (!content.length && !hasStructuredContent) return html`<p class="muted">${t("The result is empty.")}</p>`;

  const blocks = content.slice(0, MAX_CONTENT_BLOCKS);
  const furtherBlocks = content.slice(MAX_CONTENT_BLOCKS);
  const structuredContent = html`
    <h3>${t("Structured content")}</h3>
    <${TextBlock} value=${prettyJson(result.structuredContent)} label=${t("Structured content")} />
  `;
  return html`
    ${blocks.map((block) => html`<${ContentBlock} block=${block} />`)}
    ${furtherBlocks.length > 0 && html`<${TextBlock} value=${furtherBlocks} label=${t("Result")} />`}
    ${hasStructuredContent && structuredContent}
  `;
}

/** One block of a result. A URI from a server is shown as text, and is never loaded or linked. */
function ContentBlock({ block }) {
  const payload = (block?.type === "resource" ? block.resource : block) ?? {};
  const base64 = payload.data ?? payload.blob;
  const caption = payload.uri && html`<p class="code muted">${visibleText(payload.uri)}</p>`;

  if (typeof base64 === "string") {
    return html`${caption}<${Media} claimedType=${payload.mimeType} base64=${base64} />`;
  }
  if (typeof payload.text === "string") {
    return html`${caption}<${TextBlock} value=${payload.text} label=${t("Result")} />`;
  }
  return html`<${TextBlock} value=${prettyJson(block)} label=${t("Result")} />`;
}

/** An image or a sound, made only from the bytes in the result. Any other data, or damaged data, gets a note. */
function Media({ claimedType, base64 }) {
  const [isDamaged, setDamaged] = useState(false);
  const match = asText(claimedType).match(PLAYABLE_TYPE);
  if (!match || isDamaged) {
    const type = visibleText(claimedType ?? "?");
    return html`<p class="muted">${t("Data of the type {type}, which cannot be shown", { type })}</p>`;
  }

  const { mimeType, kind } = match.groups;
  const attributes = { src: `data:${mimeType};base64,${base64}`, onError: () => setDamaged(true) };
  if (kind.toLowerCase() === "image") return html`<img ...${attributes} alt=${t("An image from the tool")} />`;
  return html`<audio ...${attributes} controls aria-label=${t("Audio from the tool")} />`;
}
