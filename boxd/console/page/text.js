// Turns values into text. What a server sends can be of any type, and can hold characters that hide or reorder others.

import { language } from "./language.js";

const INVISIBLE = /(?![\n\t\r])[\p{Cc}\p{Cf}\p{Cs}\p{Default_Ignorable_Code_Point}]/gu;
// These characters are invisible too, but emoji and several scripts need them.
const JOINERS = /[\u200c\u200d\ufe0f]/u;

const TIME_FORMAT = new Intl.DateTimeFormat(language, { timeStyle: "medium", hourCycle: "h23" });
const DATE_FORMAT = new Intl.DateTimeFormat(language, { dateStyle: "short", timeStyle: "medium", hourCycle: "h23" });

export function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Returns the value if it is a list, and otherwise an empty list. */
export function asList(value) {
  return Array.isArray(value) ? value : [];
}

export function prettyJson(value) {
  return JSON.stringify(value, null, 2);
}

/** Returns a string as it is, a missing value as an empty string, and anything else as JSON. */
export function asText(value) {
  if (typeof value === "string") return value;
  if (value == null) return "";
  return prettyJson(value);
}

/** Returns a value as text in which invisible characters are escaped, except for the joiners that prose needs. */
export function visibleText(value) {
  return asText(value).replace(INVISIBLE, (character) => (JOINERS.test(character) ? character : escapeChar(character)));
}

/** Works like `visibleText`, but escapes joiners too. Use it where two different texts must never look alike. */
export function strictlyVisibleText(value) {
  return asText(value).replace(INVISIBLE, escapeChar);
}

function escapeChar(character) {
  const hex = character.codePointAt(0).toString(16);
  return `\\u{${hex}}`;
}

/** Returns whether any of the values contains the query. Case, and the width of characters, make no difference. */
export function matchesQuery(query, ...values) {
  const wanted = normalizeForSearch(query.trim());
  return values.some((value) => normalizeForSearch(value).includes(wanted));
}

function normalizeForSearch(value) {
  return asText(value).normalize("NFKC").toLowerCase();
}

export function formatMegabytes(megabytes) {
  if (megabytes < 1024) return `${Math.round(megabytes)} MB`;
  // Converting back to a number drops a final ".0".
  const gigabytes = Number((megabytes / 1024).toFixed(1));
  return `${gigabytes} GB`;
}

export function formatDuration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return `${(ms / 1000).toFixed(1)} s`;
}

/** Formats a time in seconds since the epoch. The date is shown only if it is not today's. */
export function formatTime(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? TIME_FORMAT.format(date) : DATE_FORMAT.format(date);
}
