// Shows a server's log as it is written.

import { useEffect, useState } from "preact/hooks";
import { follow, path } from "../api.js";
import { t } from "../language.js";
import { Empty, Failure, html, ScrollingLog } from "../parts.js";
import { formatTime, visibleText } from "../text.js";

const MAX_LINES = 1000;
const RECONNECT_DELAY_MS = 3000;

export function ServerLog({ serverName }) {
  const { lines, error } = useLog(serverName);
  const emptyText = t("What the server prints shows here as it happens.");
  const content = lines.length
    ? html`<${ScrollingLog} label=${t("Log")}>${lines.map(renderLine)}<//>`
    : html`<${Empty} title=${t("Nothing is logged yet")} text=${emptyText} />`;

  return html`
    <${Failure} error=${error} />
    ${content}
  `;
}

function renderLine(line) {
  return html`
    <div key=${line.id} class="line">
      <time>${formatTime(line.time)}</time>
      <span class="source">${line.source}</span>
      <span>${visibleText(line.text)}</span>
    </div>
  `;
}

/** Follows a server's log, and connects again whenever the stream ends. Returns `{ lines, error }`. */
function useLog(serverName) {
  const [log, setLog] = useState({ lines: [] });

  useEffect(() => {
    const route = path`servers/${serverName}/logs?follow=true&tail=${MAX_LINES}`;
    const controller = new AbortController();
    const { signal } = controller;
    let nextId = 0;

    async function connect() {
      // Each connection begins by sending the end of the log again, so it starts with no lines.
      let lines = [];
      function append(items) {
        const newLines = items.filter((item) => "text" in item).map((item) => ({ ...item, id: nextId++ }));
        lines = [...lines, ...newLines].slice(-MAX_LINES);
        setLog({ lines });
      }

      try {
        await follow("GET", route, undefined, signal, append);
      } catch (error) {
        if (!signal.aborted) setLog((previous) => ({ ...previous, error }));
      }
      if (!signal.aborted) setTimeout(connect, RECONNECT_DELAY_MS);
    }

    connect();
    return () => controller.abort();
  }, [serverName]);

  return log;
}
