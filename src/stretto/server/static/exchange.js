// Conversations as a JSON file: { format, version, conversations }. Each conversation is its stored
// record, with `files` added, which maps the ids of its attachments to their contents.

import { PICTURE_URL } from "./attachments.js";
import { extendConversation, readFiles } from "./conversations.js";
import { element } from "./dom.js";
import { addTurns } from "./tree.js";

const FORMAT = "stretto-conversations";
const VERSION = 1;
const MAX_BYTES = 500e6; // A browser's longest string is little more.
const MAX_TURNS = 10_000; // in one conversation
const DOWNLOAD_MS = 60_000;

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^\w{1,64}$/.test(value);
const isObject = (value) => typeof value === "object" && value !== null;
const orNull = (check) => (value) => value === null || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const shaped = (checks) => (value) =>
  isObject(value) && Object.entries(checks).every(([name, check]) => check(value[name]));

const isAttachment = shaped({
  id: isId,
  name: isText,
  kind: (kind) => kind === "text" || kind === "picture",
});
const isTurn = shaped({
  id: isId,
  parent: orNull(isId),
  first: orNull(isId),
  created: Number.isFinite,
  question: isText,
  attachments: listOf(isAttachment),
  answer: isText,
  reasoning: isText,
  model: isText,
  context: Number.isFinite,
  ending: orNull(isText),
  timings: orNull((timings) => isObject(timings) && Object.values(timings).every(Number.isFinite)),
});
const hasFields = shaped({
  id: isId,
  title: isText,
  created: Number.isFinite,
  updated: Number.isFinite,
  leaf: orNull(isId),
  turns: listOf(isTurn),
  files: isObject,
});

function isConversation(value) {
  if (!hasFields(value) || value.turns.length > MAX_TURNS) return false;
  const { turns, files } = value;
  // A picture's contents become an address, which must not lead anywhere.
  const isStored = ({ id, kind }) =>
    isText(files[id]) && (kind === "text" || PICTURE_URL.test(files[id]));
  return (
    turns.some((turn) => turn.parent === null) &&
    new Set(turns.map((turn) => turn.id)).size === turns.length &&
    turns.every((turn) => turn.attachments.every(isStored))
  );
}

export async function exportConversations(records, name) {
  const conversations = [];
  for (const record of records) {
    const files = await readFiles(
      record.id,
      record.turns.flatMap((turn) => turn.attachments),
    );
    conversations.push({ ...record, files: Object.fromEntries(files) });
  }
  const text = JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", [], { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

async function readExport(file) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is larger than the limit of 500 MB.`);
  let content;
  try {
    content = JSON.parse(await file.text());
  } catch {
    throw new Error(`${file.name} is not valid JSON in UTF-8, so nothing was imported.`);
  }
  if (content?.format !== FORMAT || !Array.isArray(content.conversations)) {
    throw new Error(`${file.name} was not exported from this page, so nothing was imported.`);
  }
  if (content.version !== VERSION) {
    throw new Error(
      `${file.name} has format version ${content.version}. Upgrade Stretto to open it.`,
    );
  }
  const damaged = content.conversations.findIndex((each) => !isConversation(each));
  if (damaged >= 0) {
    throw new Error(
      `Conversation ${damaged + 1} of ${file.name} is damaged, so nothing was imported.`,
    );
  }
  return content.conversations;
}

/** Adds a file's conversations and turns, and overwrites none. Returns how many had any news. */
export async function importConversations(file) {
  let count = 0;
  for (const { files, ...record } of await readExport(file)) {
    const merge = (stored) => {
      if (addTurns(stored, record.turns)) count++;
      stored.updated = Math.max(stored.updated, record.updated);
    };
    await extendConversation(record, merge, new Map(Object.entries(files)));
  }
  return count;
}
