// Calls the daemon's API with the token of this browser's sign-in.

import { fetchWithRetries } from "./fetching.js";
import { t } from "./language.js";

// This key of localStorage holds the newest token.
const NEWEST_TOKEN_KEY = "boxd.token";
// Each token also has a key of its own, so that two tabs which sign in at once cannot overwrite each other's.
const TOKEN_KEY_PREFIX = "boxd.held.";
const SIGN_OUT_TIMEOUT_MS = 10_000;
// Any other POST, such as the call of a tool, must never be sent twice.
const REPEATABLE_POSTS = /^(console|drafts)\/|^servers\/[^/]+\/(discover|restart|trust)\b/;

/** An error to show to the user. It has the fields of an error of the API, such as `code`, `message` and `hint`. */
export class ApiError extends Error {
  constructor(fields) {
    super(fields.message);
    Object.assign(this, fields);
  }
}

/** Returns every token that this browser was given and that may still be valid. The first is the one in use. */
function storedTokens() {
  const newest = localStorage.getItem(NEWEST_TOKEN_KEY);
  const all = Object.keys(localStorage)
    .filter((key) => key.startsWith(TOKEN_KEY_PREFIX))
    .map((key) => key.slice(TOKEN_KEY_PREFIX.length));
  return [...new Set([newest, ...all].filter(Boolean))];
}

export function isSignedIn() {
  return storedTokens().length > 0;
}

/**
 * Exchanges the code of a sign-in link for a token.
 * Earlier tokens are kept until the user signs out, since another tab may have a call or a test running on one.
 */
export async function signIn(code) {
  const { token } = await api("POST", "console/sign-in", { code });
  localStorage.setItem(TOKEN_KEY_PREFIX + token, "");
  localStorage.setItem(NEWEST_TOKEN_KEY, token);
}

/** Ends every sign-in. A token is forgotten only once the daemon has ended it, so a failure can be tried again. */
export async function signOut() {
  while (isSignedIn()) {
    const token = storedTokens().at(-1);
    try {
      await send("POST", "console/sign-out", undefined, { token, signal: AbortSignal.timeout(SIGN_OUT_TIMEOUT_MS) });
    } catch (error) {
      if (error.code !== "unauthorized") throw error;
    }
    forgetToken(token);
  }
}

function forgetToken(token) {
  localStorage.removeItem(TOKEN_KEY_PREFIX + token);
  if (localStorage.getItem(NEWEST_TOKEN_KEY) === token) localStorage.removeItem(NEWEST_TOKEN_KEY);
  // The browser sends this event only to the other tabs, and this one must notice the change too.
  dispatchEvent(new Event("storage"));
}

/** A template tag that escapes the values which are put in a path or a query. */
export function path(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** Works like JSON.parse, but keeps the digits of an integer that is too large for a double, if the browser can. */
export function parseExactly(text) {
  return JSON.parse(text, (_key, value, context) => {
    const hasLostDigits = Number.isInteger(value) && !Number.isSafeInteger(value);
    return hasLostDigits && context ? JSON.rawJSON(context.source) : value;
  });
}

/**
 * Sends a request to a route under /v1/, and returns the JSON of the reply. A failure throws an ApiError.
 *
 * Among the options, `signal` aborts the request, `onlyNew` refuses to replace something that exists,
 * and `parse` takes the place of JSON.parse.
 */
export async function api(method, route, body, { parse = JSON.parse, ...options } = {}) {
  const reply = await send(method, route, body, options);
  if (reply.status === 204) return null;

  const text = await reply.text().catch(throwUnreachable);
  return parse(text);
}

/** Sends a request whose reply has an object on each line, and passes them to `onItems` in batches as they arrive. */
export async function follow(method, route, body, signal, onItems) {
  const reply = await send(method, route, body, { signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();

  let unfinishedLine = "";
  while (true) {
    const chunk = await reader.read().catch(throwUnreachable);
    if (chunk.done) return;

    const lines = (unfinishedLine + chunk.value).split("\n");
    unfinishedLine = lines.pop();
    onItems(lines.map((line) => JSON.parse(line)));
  }
}

async function send(method, route, body, { signal, onlyNew, token = storedTokens()[0] }) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${token ?? ""}` };
  if (onlyNew) headers["If-None-Match"] = "*";
  const options = { method, signal, cache: "no-store", body: JSON.stringify(body), headers };

  const isRepeatable = method !== "POST" || REPEATABLE_POSTS.test(route);
  const request = isRepeatable ? fetchWithRetries : fetch;
  const reply = await request(`../v1/${route}`, options).catch(throwUnreachable);
  if (reply.ok) return reply;

  const error = await readError(reply);
  // A link that is opened a second time is refused, and that must not end the sign-in which it gave the first time.
  const isTokenRefused = error.code === "unauthorized" && route !== "console/sign-in" && token;
  if (isTokenRefused) {
    forgetToken(token);
    if (method === "GET" && isSignedIn()) return send(method, route, body, { signal });
  }
  throw error;
}

async function readError(reply) {
  const { error } = await reply.json().catch(throwUnreachable);
  // A reply that does not hold an error of boxd's comes from something else, such as a proxy.
  if (error == null) throwUnreachable();
  return new ApiError(error);
}

/** Throws the error for a daemon that does not answer, unless the request was aborted on purpose. */
function throwUnreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  throw new ApiError({
    code: "daemon_unavailable",
    message: t("The daemon does not answer."),
    hint: t("If it has stopped, run `boxd console` again."),
  });
}
