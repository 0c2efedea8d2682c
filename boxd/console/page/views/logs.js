// A server's log, as it is written.

import { useEffect, useState } from "preact/hooks";
import { follow, path } from "../api.js";
import { t } from "../language.js";
import { Empty, Failure, html, Tail } from "../parts.js";
import { moment, visible } from "../text.js";

const KEPT_LINES = 1000;
const RETRY_MS = 3000;

export function Logs({ name }) {
  const [{ entries, error }, setLog] = useState({ entries: [] });
  useEffect(() => {
    const leaving = new AbortController();
    let number = 0;
    async function read() {
      let kept = [];
      await follow(
        "GET",
        path`servers/${name}/logs?follow=true&tail=${KEPT_LINES}`,
        undefined,
        leaving.signal,
        (more) => {
          const numbered = more.filter((entry) => "text" in entry).map((entry) => ({ ...entry, number: number++ }));
          setLog({ entries: (kept = [...kept, ...numbered].slice(-KEPT_LINES)) });
        },
      ).catch((cause) => leaving.signal.aborted || setLog((was) => ({ ...was, error: cause })));
      if (!leaving.signal.aborted) setTimeout(read, RETRY_MS);
    }
    read();
    return () => leaving.abort();
  }, [name]);
  const line = (entry) => html`
    <div key=${entry.number} class="line">
      <time>${moment(entry.time)}</time>
      <span class="source">${entry.source}</span>
      <span>${visible(entry.text)}</span>
    </div>
  `;
  return html`
    <${Failure} error=${error} />
    ${
      entries.length
        ? html`
            <${Tail} label=${t("Log")}>${entries.map(line)}<//>
          `
        : html`
            <${Empty}
              title=${t("Nothing is logged yet")}
              text=${t("What the server prints shows here as it happens.")}
            />
          `
    }
  `;
}
