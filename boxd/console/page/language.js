// Translates the page. Its texts are written in English, and are the keys of the translations in words/.

import { fetchWithRetries } from "./fetching.js";

export const LANGUAGES = { en: "English", ja: "日本語", zh: "简体中文" };
const LANGUAGE_KEY = "boxd.language";

export const language = preferredLanguage();
document.documentElement.lang = language;
const translations = await loadTranslations();

/** Returns the language that the user chose here, or else the first of the browser's languages that the page has. */
function preferredLanguage() {
  const browserLanguages = navigator.languages.map((tag) => tag.split("-")[0]);
  const candidates = [localStorage.getItem(LANGUAGE_KEY), ...browserLanguages];
  return candidates.find((candidate) => Object.hasOwn(LANGUAGES, candidate)) ?? "en";
}

async function loadTranslations() {
  if (language === "en") return {};
  const reply = await fetchWithRetries(`words/${language}.json`);
  return reply.json();
}

/** Translates a text, and fills its placeholders, such as `{name}`, from `values`. */
export function t(text, values) {
  const translated = translations[text] ?? text;
  return translated.replace(/\{(\w+)\}/g, (placeholder, key) => values?.[key] ?? placeholder);
}

export function chooseLanguage(chosen) {
  localStorage.setItem(LANGUAGE_KEY, chosen);
  location.reload();
}
