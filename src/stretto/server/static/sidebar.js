// The list of conversations: searching, renaming, deleting, exporting and importing.

import {
  conversationEvents,
  conversations,
  editConversation,
  extendConversation,
  replaceConversation,
} from "./conversations.js";
import { byId, fromTemplate, onActions, setChildren, setText, showError } from "./dom.js";
import { exportConversations, importConversations } from "./exchange.js";
import { report, toast } from "./notices.js";
import { saveSetting, setting } from "./settings.js";
import { addTurns } from "./tree.js";

const search = byId("search");
const isNarrow = matchMedia("(width < 52rem)"); // Then the list lies over the conversation.
const rows = new Map();
const searchTexts = new WeakMap(); // A changed conversation is a new record.
let currentId = null;

/** A text without case and accents. */
const folded = (text) =>
  text
    .normalize("NFD")
    .replace(/\p{Diacritic}/gu, "")
    .toLowerCase();

function searchTextOf(conversation) {
  if (!searchTexts.has(conversation)) {
    const texts = conversation.turns.flatMap(({ question, answer, attachments }) => [
      question,
      answer,
      ...attachments.map((each) => each.name),
    ]);
    searchTexts.set(conversation, folded([conversation.title, ...texts].join("\n")));
  }
  return searchTexts.get(conversation);
}

async function deleteConversation(id) {
  const wasCurrent = id === currentId;
  let deleted;
  const files = await replaceConversation(id, (record) => void (deleted = record));
  if (!deleted) return;
  toast(`Deleted “${deleted.title}”`, async () => {
    await extendConversation(deleted, (record) => addTurns(record, deleted.turns), files);
    if (wasCurrent) location.hash = id;
  });
}

function setUpRenaming(row, id) {
  const field = row.querySelector("input");
  const end = (isKept) => {
    if (field.hidden) return;
    field.hidden = true;
    const title = field.value.trim();
    if (isKept && title) editConversation(id, (record) => (record.title = title)).catch(report);
  };
  field.addEventListener("blur", () => end(true));
  field.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    end(event.key === "Enter");
    row.querySelector("a").focus();
  });
  return () => {
    Object.assign(field, { hidden: false, value: conversations.get(id).title });
    field.select();
  };
}

function newRow(id) {
  const row = fromTemplate("row-template");
  row.querySelector("a").href = `#${id}`;
  onActions(row, {
    rename: setUpRenaming(row, id),
    delete: () => deleteConversation(id).catch(report),
    export() {
      const conversation = conversations.get(id);
      exportConversations([conversation], conversation.title).catch(report);
    },
  });
  rows.set(id, row);
  return row;
}

function rowOf({ id, title }) {
  const row = rows.get(id) ?? newRow(id);
  const link = row.querySelector("a");
  setText(link, title);
  link.title = title;
  link.ariaCurrent = id === currentId ? "page" : null;
  return row;
}

function draw() {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  const found = [...conversations.values()]
    .filter((each) => words.every((word) => searchTextOf(each).includes(word)))
    .sort((a, b) => b.updated - a.updated);
  for (const id of rows.keys()) if (!conversations.has(id)) rows.delete(id);
  setChildren(byId("conversations"), found.map(rowOf));
  const whyEmpty = conversations.size
    ? "Nothing matches."
    : "Conversations are kept in this browser.";
  setText(byId("list-note"), found.length ? "" : whyEmpty);
  byId("export-all").disabled = !conversations.size;
}

function setOpen(isOpen) {
  byId("sidebar").hidden = !isOpen;
  byId("toggle-sidebar").ariaExpanded = String(isOpen);
}

const showAsUsual = () => setOpen(!isNarrow.matches && setting("sidebar") !== "closed");

export function markCurrent(id) {
  currentId = id;
  draw();
}

async function importFiles(files) {
  showError("");
  let count = 0;
  for (const file of files) count += await importConversations(file);
  const counted = `${count} ${count === 1 ? "conversation" : "conversations"}`;
  toast(count ? `Imported ${counted}` : "All of that is here already");
}

byId("toggle-sidebar").addEventListener("click", () => {
  const isOpen = byId("sidebar").hidden;
  setOpen(isOpen);
  if (!isNarrow.matches) saveSetting("sidebar", isOpen ? "" : "closed");
});

for (const id of ["scrim", "new-chat"]) byId(id).addEventListener("click", showAsUsual);
byId("conversations").addEventListener(
  "click",
  ({ target }) => target.matches("a") && showAsUsual(),
);
byId("sidebar").addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  event.stopPropagation(); // It ends a search or a renaming, and not the answer.
  if (event.target.matches("a, button")) showAsUsual();
});
isNarrow.addEventListener("change", showAsUsual);

byId("export-all").addEventListener("click", () => {
  const name = `stretto-conversations-${new Date().toISOString().slice(0, 10)}`;
  exportConversations([...conversations.values()], name).catch(report);
});
byId("import").addEventListener("click", () => byId("import-files").click());
byId("import-files").addEventListener("change", ({ target }) => {
  importFiles([...target.files]).catch((error) => {
    report(error);
    showAsUsual(); // On a phone, the list would cover the message.
  });
  target.value = "";
});

search.addEventListener("input", draw);
conversationEvents.addEventListener("change", draw);
showAsUsual();
