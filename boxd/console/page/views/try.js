// Calls a tool from a form, and shows each call as a card.

import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { api, ApiError, parseExactly, path } from "../api.js";
import { t } from "../language.js";
import { announceChange } from "../loading.js";
import { Badge, Block, Check, Empty, Failure, Heading, html, Input, Loading, submitting } from "../parts.js";
import { asList, asText, duration, moment, pretty, visible, whollyVisible } from "../text.js";
import { History } from "./history.js";
import { Description } from "./lists.js";
import { argumentsOf, Fields, fieldsOf, readJson } from "./schema.js";
import { useLists } from "./server.js";

const KEPT_CARDS = 10;

async function callTool(server, tool, given, signal) {
  const { origins, servers } = await api("GET", path`tools?servers=${server}&wait=3600`, undefined, { signal });
  const name = Object.keys(origins).find((each) => origins[each].tool === tool);
  if (!name) throw new ApiError(servers[0]?.error ?? { message: t("This tool is switched off, held back or gone") });
  return api("POST", path`tools/call?servers=${server}`, { name, arguments: given }, { signal, parse: parseExactly });
}

export function TryView({ server, name = "" }) {
  const lists = useLists(server);
  const [calls, setCalls] = useState([]);
  const running = useRef(new Set());
  useEffect(() => () => running.current.forEach((each) => each.abort()), []);
  const tool = server.enabled && lists.data?.tools.find((each) => each.name === name);

  async function call(given) {
    const card = { given, began: Date.now(), stopper: new AbortController() };
    running.current.add(card.stopper);
    setCalls((had) => [card, ...had].slice(0, KEPT_CARDS));
    const ending = await callTool(server.name, name, given, card.stopper.signal).then(
      (result) => ({ result }),
      (error) => ({ error: card.stopper.signal.aborted ? { message: t("You cancelled the call.") } : error }),
    );
    running.current.delete(card.stopper);
    setCalls((had) => had.map((each) => (each === card ? { ...card, ...ending, ms: Date.now() - card.began } : each)));
    announceChange();
  }

  return html`
    <${Heading} title=${whollyVisible(name)} back=${[path`#/servers/${server.name}`, server.name]} />
    <${Failure} error=${lists.error} showsPhase />
    ${
      tool
        ? html`
            <div class="halves">
              <${Form} tool=${tool} call=${call} />
              <div class="stack" aria-live="polite">
                ${calls.map(
                  (each) => html`
                    <${CallCard} key=${each.began} ...${each} />
                  `,
                )}
                ${
                  !calls.length &&
                  html`
                    <${Empty}
                      title=${t("The result shows here")}
                      text=${t("This is a real call, so the tool does what it would for a model.")}
                    />
                  `
                }
              </div>
            </div>
          `
        : lists.isLoading
          ? html`
              <${Loading} />
            `
          : !lists.error &&
            html`
              <${Empty} title=${t("This tool is switched off, held back or gone")} />
            `
    }
    <section>
      <h2>${t("Recent calls")}</h2>
      <${History} server=${server.name} most=${20} />
    </section>
  `;
}

function Form({ tool, call }) {
  const fields = useMemo(() => fieldsOf(tool.inputSchema), [tool]);
  const [typed, setTyped] = useState({});
  // It is kept while the form is shown again, until a field changes.
  const [json, setJson] = useState(null);
  const [isJson, setIsJson] = useState(false);
  const [error, setError] = useState(null);
  function attempt(work) {
    try {
      work();
      setError(null);
    } catch (cause) {
      setError(cause);
    }
  }
  function type(key, text) {
    setTyped((had) => ({ ...had, [key]: text }));
    setJson(null);
  }
  function showJson(isOn) {
    setJson(json ?? pretty(argumentsOf(fields, typed)));
    setIsJson(isOn);
  }
  const submit = () => attempt(() => call(isJson ? readJson(json, t("Arguments")) : argumentsOf(fields, typed)));
  const onKeyDown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit();
  return html`
    <form class="card stack" onSubmit=${submitting(submit)} onKeyDown=${onKeyDown}>
      <${Description} value=${tool.description} />
      ${
        isJson
          ? html`
              <${Input} label=${t("Arguments")} class="code" rows="8" value=${json} set=${setJson} />
            `
          : fields.length
            ? html`
                <${Fields} fields=${fields} typed=${typed} set=${type} />
              `
            : html`
                <p class="muted">${t("This tool lists no arguments.")}</p>
              `
      }
      <${Failure} error=${error} />
      <div class="actions">
        <button class="primary" title="Ctrl+Enter">${t("Call")}</button>
        <${Check} label=${t("Edit as JSON")} value=${isJson} set=${(isOn) => attempt(() => showJson(isOn))} />
      </div>
    </form>
  `;
}

function CallCard({ given, began, stopper, result, error, ms }) {
  const hasFailed = error || result?.isError;
  const content = asList(result?.content);
  const hasStructure = result?.structuredContent != null;
  return html`
    <article class="card stack tight call" aria-label=${t("Call")}>
      <header>
        ${
          ms === undefined
            ? html`
                <${Loading}>${t("Calling…")}<//>
                <button class="small" onClick=${() => stopper.abort()}>${t("Cancel")}</button>
              `
            : html`
                <${Badge} tone="dot ${hasFailed ? "bad" : "good"}">${hasFailed ? t("Failed") : t("Done")}<//>
                <span class="muted">${`${moment(began / 1000)} · ${duration(ms)}`}</span>
              `
        }
      </header>
      <h3>${t("Arguments")}</h3>
      <${Block} value=${pretty(given)} label=${t("Arguments")} />
      ${
        ms !== undefined &&
        html`
          <h3>${hasFailed ? t("Error") : t("Result")}</h3>
        `
      }
      <${Failure} error=${error} />
      ${content.slice(0, 200).map(
        (block) => html`
          <${Content} block=${block} />
        `,
      )}
      ${
        content.length > 200 &&
        html`
          <${Block} value=${content.slice(200)} label=${t("Result")} />
        `
      }
      ${
        result &&
        !content.length &&
        !hasStructure &&
        html`
          <p class="muted">${t("The result is empty.")}</p>
        `
      }
      ${
        hasStructure &&
        html`
          <h3>${t("Structured content")}</h3>
          <${Block} value=${pretty(result.structuredContent)} label=${t("Structured content")} />
        `
      }
    </article>
  `;
}

/** An address from a server is shown, and never loaded or linked. An image or a sound comes only from its own bytes. */
function Content({ block }) {
  const [isBroken, setBroken] = useState(false);
  const item = (block?.type === "resource" ? block.resource : block) ?? {};
  const [, type, kind] = asText(item.mimeType).match(/^((image|audio)\/[\w.+-]+)(;|$)/i) ?? [];
  const bytes = item.data ?? item.blob;
  const caption =
    item.uri &&
    html`
      <p class="code muted">${visible(item.uri)}</p>
    `;
  if (typeof bytes === "string" && kind && !isBroken) {
    const media = { src: `data:${type};base64,${bytes}`, onError: () => setBroken(true) };
    return html`
      ${caption}${
        kind.toLowerCase() === "image"
          ? html`
              <img ...${media} alt=${t("An image from the tool")} />
            `
          : html`
              <audio ...${media} controls aria-label=${t("Audio from the tool")} />
            `
      }
    `;
  }
  if (typeof bytes === "string") {
    return html`
      ${caption}
      <p class="muted">
        ${t("Data of the type {type}, which cannot be shown", { type: visible(item.mimeType ?? "?") })}
      </p>
    `;
  }
  const isText = typeof item.text === "string";
  return html`
    ${isText && caption}
    <${Block} value=${isText ? item.text : pretty(block)} label=${t("Result")} />
  `;
}
