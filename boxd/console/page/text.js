// Turns values into text. What a server sends can be of any type, and can hold characters that hide or reorder others.

import { language } from "./language.js";

const UNSEEN = /(?![\n\t\r])[\p{Cc}\p{Cf}\p{Cs}\p{Default_Ignorable_Code_Point}]/gu;
// Emoji and several scripts need these.
const JOINERS = /[\u200c\u200d\ufe0f]/u;

const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

export const pretty = (value) => JSON.stringify(value, null, 2);

export const asText = (value) => (typeof value === "string" ? value : value == null ? "" : pretty(value));

export const visible = (value) => asText(value).replace(UNSEEN, (each) => (JOINERS.test(each) ? each : escaped(each)));

export const whollyVisible = (value) => asText(value).replace(UNSEEN, escaped);

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

export const asList = (value) => (Array.isArray(value) ? value : []);

export const lines = (text) => text.split("\n").flatMap((line) => line.trim() || []);

const folded = (value) => asText(value).normalize("NFKC").toLowerCase();

export const matches = (query, ...values) => values.some((value) => folded(value).includes(folded(query.trim())));

export const megabytes = (count) => (count < 1024 ? `${Math.round(count)} MB` : `${+(count / 1024).toFixed(1)} GB`);

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

const timeOfDay = new Intl.DateTimeFormat(language, { timeStyle: "medium", hourCycle: "h23" });
const withDay = new Intl.DateTimeFormat(language, { dateStyle: "short", timeStyle: "medium", hourCycle: "h23" });

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return (date.toDateString() === new Date().toDateString() ? timeOfDay : withDay).format(date);
}
