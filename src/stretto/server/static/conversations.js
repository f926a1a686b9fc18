// The stored conversations. Every change reads and writes its record in one transaction, and then
// tells the other tabs, so no tab overwrites what another has added. tree.js has the records' form.

import { transact } from "./database.js";

/** Every conversation by its id, as it was last read. */
export const conversations = new Map();
/** Sends "change" whenever `conversations` has changed. */
export const conversationEvents = new EventTarget();

const otherTabs = new BroadcastChannel("stretto.conversations");

const announce = () => conversationEvents.dispatchEvent(new Event("change"));
const fileIdsOf = (record) =>
  new Set(record?.turns.flatMap((turn) => turn.attachments.map((file) => file.id)));

function remember(id, record) {
  if (record) conversations.set(id, record);
  else conversations.delete(id);
  announce();
}

export async function loadConversations() {
  const records = await transact("readonly", (stores) => stores.conversations.getAll());
  conversations.clear();
  for (const record of records) conversations.set(record.id, record);
  announce();
}

/**
 * Stores what `change` returns for the present record, or deletes the record if that is nothing.
 * `files` maps the ids of new attachments to their contents. The result is such a map of the
 * attachments that are no longer used, and so have been deleted.
 */
export async function replaceConversation(id, change, files = new Map()) {
  const removed = new Map();
  const changed = await transact("readwrite", async (stores) => {
    const present = await stores.conversations.get(id);
    const before = fileIdsOf(present);
    const record = change(present);
    const after = fileIdsOf(record);
    for (const [file, data] of files) {
      if (after.has(file) && !before.has(file)) stores.files.put(data, [id, file]);
    }
    for (const file of before) {
      if (after.has(file)) continue;
      removed.set(file, await stores.files.get([id, file]));
      stores.files.delete([id, file]);
    }
    if (record) stores.conversations.put(record, id);
    else stores.conversations.delete(id);
    return record;
  });
  remember(id, changed);
  otherTabs.postMessage(id);
  return removed;
}

/** Lets `edit` change a conversation in place. One that has no turns left is deleted. */
export function editConversation(id, edit, files) {
  const change = (record) => {
    if (record) edit(record);
    return record?.turns.length ? record : undefined;
  };
  return replaceConversation(id, change, files);
}

/** Like `editConversation`, but it starts from `empty` if the conversation is not stored. */
export function extendConversation(empty, edit, files) {
  const change = (record = { ...empty, turns: [] }) => {
    edit(record);
    return record;
  };
  return replaceConversation(empty.id, change, files);
}

/** A map from the ids of these attachments to their contents: text, or a picture's data: URL. */
export function readFiles(owner, attachments) {
  return transact("readonly", async ({ files }) => {
    const found = new Map();
    for (const { id } of attachments) found.set(id, (await files.get([owner, id])) ?? "");
    return found;
  });
}

otherTabs.addEventListener("message", async ({ data: id }) => {
  remember(id, await transact("readonly", (stores) => stores.conversations.get(id)));
});
