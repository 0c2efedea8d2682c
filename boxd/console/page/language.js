// The page's own words are written in English, and looked up in words/ for another language.

import { fetchWithRetries } from "./fetching.js";

export const LANGUAGES = { en: "English", ja: "日本語", zh: "简体中文" };

const wanted = [localStorage.getItem("boxd.language"), ...navigator.languages.map((tag) => tag.split("-")[0])];
export const language = wanted.find((each) => Object.hasOwn(LANGUAGES, each)) ?? "en";
document.documentElement.lang = language;

const words = language === "en" ? {} : await (await fetchWithRetries(`words/${language}.json`)).json();

export const t = (text, values) => (words[text] ?? text).replace(/\{(\w+)\}/g, (all, key) => values?.[key] ?? all);

export function chooseLanguage(chosen) {
  localStorage.setItem("boxd.language", chosen);
  location.reload();
}
