// Calls the daemon's API with the token of this browser's sign-in.

import { fetchWithRetries } from "./fetching.js";
import { t } from "./language.js";

const KEY = "boxd.token";
// Any other POST, such as a tool's call, must never be sent twice.
const REPEATABLE_POSTS = /^(console|drafts)\/|^servers\/[^/]+\/(discover|restart|trust)\b/;

export class ApiError extends Error {
  constructor(error) {
    super(error.message);
    Object.assign(this, error);
  }
}

export const isSignedIn = () => localStorage.getItem(KEY) !== null;

export async function signIn(code) {
  localStorage.setItem(KEY, (await api("POST", "console/sign-in", { code })).token);
}

export async function signOut() {
  await api("POST", "console/sign-out").finally(forgetToken);
}

function forgetToken() {
  localStorage.removeItem(KEY);
  dispatchEvent(new Event("storage"));
}

/** A template tag that escapes what is put in a path or a query. */
export const path = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

/** JSON.parse, but that an integer too large for a double keeps its digits where the browser can do that. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );

export async function api(method, route, body, { parse = JSON.parse, ...options } = {}) {
  const reply = await send(method, route, body, options);
  return reply.status === 204 ? null : parse(await reply.text().catch(unreachable));
}

/** Gives `onItems` the objects of a stream as they arrive, several at a time. */
export async function follow(method, route, body, signal, onItems) {
  const reader = (await send(method, route, body, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(unreachable)).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    onItems(lines.map((line) => JSON.parse(line)));
  }
}

async function send(method, route, body, { signal, onlyNew }) {
  const token = localStorage.getItem(KEY);
  const request = method !== "POST" || REPEATABLE_POSTS.test(route) ? fetchWithRetries : fetch;
  const reply = await request(`../v1/${route}`, {
    method,
    signal,
    cache: "no-store",
    body: JSON.stringify(body),
    headers: {
      "Content-Type": "application/json",
      Authorization: `Bearer ${token ?? ""}`,
      ...(onlyNew && { "If-None-Match": "*" }),
    },
  }).catch(unreachable);
  if (reply.ok) return reply;
  // A link that was used already must not end the sign-in that it gave.
  if (reply.status === 401 && route !== "console/sign-in" && token === localStorage.getItem(KEY)) forgetToken();
  throw new ApiError((await reply.json().catch(unreachable)).error ?? unreachable());
}

function unreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  throw new ApiError({
    code: "daemon_unavailable",
    message: t("The daemon does not answer."),
    hint: t("If it has stopped, run `boxd console` again."),
  });
}
