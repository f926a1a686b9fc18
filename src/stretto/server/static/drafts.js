// The message that is being written in each conversation: { version, text, attachments }.
//
// A draft is written at once, in two places. sessionStorage belongs to one tab, so two tabs keep
// their own texts through a reload. localStorage keeps the latest one for when the tab has closed.

import { readFiles } from "./conversations.js";
import { transact } from "./database.js";

const VERSION = 1;
const OWNER = "draft"; // of the attachments' contents in the database

const keyOf = (place) => `stretto.draft.${place}`;
const unsaved = new Map(); // Stands in for storage that is blocked or full.

function stored(storage, place) {
  try {
    return window[storage].getItem(keyOf(place));
  } catch {
    return null;
  }
}

/** The draft of this place, or null if it has none. */
export function readDraft(place) {
  const text =
    unsaved.get(place) ?? stored("sessionStorage", place) ?? stored("localStorage", place);
  try {
    const draft = JSON.parse(text);
    return draft?.version === VERSION ? draft : null;
  } catch {
    return null;
  }
}

export function saveDraft(place, text, attachments) {
  if (!text && !attachments.length) return clearDraft(place);
  const draft = JSON.stringify({ version: VERSION, text, attachments });
  try {
    sessionStorage.setItem(keyOf(place), draft);
    localStorage.setItem(keyOf(place), draft);
    unsaved.delete(place);
  } catch {
    unsaved.set(place, draft);
  }
}

/** Forgets this tab's draft. A newer one that another tab has written stays, out of this one's sight. */
export function clearDraft(place) {
  const own = stored("sessionStorage", place);
  const latest = stored("localStorage", place);
  const isOwnLatest = own === null || latest === null || own === latest;
  unsaved.delete(place);
  try {
    if (!isOwnLatest) return sessionStorage.setItem(keyOf(place), "null");
    sessionStorage.removeItem(keyOf(place));
    localStorage.removeItem(keyOf(place));
  } catch {
    // Storage is blocked, so it holds nothing.
  }
}

export function placesWithDrafts() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(keyOf("")));
    return keys.map((key) => key.slice(keyOf("").length));
  } catch {
    return [];
  }
}

export const readDraftFiles = (attachments) => readFiles(OWNER, attachments);

export function saveDraftFiles(contents) {
  return transact("readwrite", ({ files }) => {
    for (const [id, data] of contents) files.put(data, [OWNER, id]);
  });
}

export function deleteDraftFiles(attachments) {
  return transact("readwrite", ({ files }) => {
    for (const { id } of attachments) files.delete([OWNER, id]);
  });
}
