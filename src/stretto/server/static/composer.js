// The box in which a message is written, with its attachments. Each place has its own draft. A
// place is "new", a conversation's id, or "conversation/turn" while a question is being edited.

import { attachmentChip, readAttachment } from "./attachments.js";
import { byId, showError } from "./dom.js";
import {
  clearDraft,
  deleteDraftFiles,
  readDraft,
  readDraftFiles,
  saveDraft,
  saveDraftFiles,
} from "./drafts.js";
import { canSee, chosenModel, modelEvents } from "./models.js";
import { report } from "./notices.js";

const MAX_ATTACHMENTS = 32;
const MIRRORED_CHARACTERS = 4000; // more than the box shows at its full height
const STOP_DELAY_MS = 400; // Stop takes the place of Send, where a second tap would hit it.
const NO_DRAFT = { text: "", attachments: [] };

const input = byId("message");
const form = byId("composer");
const hasKeyboard = !matchMedia("(pointer: coarse)").matches;

let place = null;
let attachments = [];
const contents = new Map(); // of the attachments, by their ids
let reading = Promise.resolve(); // ends when every file that was given has been read

/** The box grows with a hidden copy of its text. Measuring it would disturb the scroll position. */
function fit() {
  input.parentElement.dataset.text = `${input.value.slice(0, MIRRORED_CHARACTERS)} `;
}

/** The box counts for its own place, because the stored draft may by now be another tab's. */
function draftOf(target) {
  return target === place ? { text: input.value, attachments } : (readDraft(target) ?? NO_DRAFT);
}

function save() {
  saveDraft(place, input.value, attachments);
}

/** Why the attached pictures cannot be sent, or "" if they can. */
function blindness() {
  const model = chosenModel();
  if (!model || canSee(model) || !attachments.some((each) => each.kind === "picture")) return "";
  return `${model.id} cannot see pictures. Choose a model that can, or remove the picture.`;
}

function drawAttachments() {
  const chip = (each) => attachmentChip(each, contents.get(each.id), () => remove(each));
  byId("attached").replaceChildren(...attachments.map(chip));
  showError(blindness(), byId("cannot-see"));
}

function remove(attachment) {
  attachments = attachments.filter((each) => each !== attachment);
  contents.delete(attachment.id);
  save();
  drawAttachments();
  deleteDraftFiles([attachment]).catch(report);
  input.focus();
}

function showDraft() {
  const draft = readDraft(place);
  if (input.value !== (draft?.text ?? "")) input.value = draft?.text ?? "";
  fit();
  const wanted = (attachments = draft?.attachments ?? []);
  const show = async () => {
    const unread = wanted.filter((each) => !contents.has(each.id));
    for (const [id, data] of await readDraftFiles(unread)) if (data) contents.set(id, data);
    if (attachments !== wanted) return;
    attachments = wanted.filter((each) => contents.has(each.id)); // Another tab may have sent some.
    drawAttachments();
  };
  reading = reading.then(show).catch(report);
}

/** Adds a text and attachments to the start of a place's draft. `files` has their contents. */
export async function addToDraft(target, text, added, files = new Map()) {
  const draft = draftOf(target);
  const joined = [text, draft.text].filter(Boolean).join("\n\n");
  saveDraft(target, joined, [...added, ...draft.attachments]);
  for (const [id, data] of files) contents.set(id, data);
  if (target === place) showDraft();
  if (files.size) await saveDraftFiles(files);
}

export function moveDraft(source, target) {
  const draft = draftOf(source);
  if (!draft.text && !draft.attachments.length) return;
  clearDraft(source);
  addToDraft(target, draft.text, draft.attachments);
}

function attach(files) {
  const target = place;
  showError("");
  const add = async (file) => {
    if (attachments.length >= MAX_ATTACHMENTS) {
      throw new Error(`A message can have ${MAX_ATTACHMENTS} attachments.`);
    }
    const [attachment, data] = await readAttachment(file);
    await saveDraftFiles(new Map([[attachment.id, data]]));
    contents.set(attachment.id, data);
    const draft = draftOf(target);
    saveDraft(target, draft.text, [...draft.attachments, attachment]);
    if (target !== place) return;
    attachments = [...attachments, attachment];
    drawAttachments();
  };
  for (const file of files) reading = reading.then(() => add(file)).catch(report);
}

export function showPlace(next) {
  if (next === place) return;
  place = next;
  byId("attached").replaceChildren();
  showDraft();
}

export function focusComposer() {
  if (hasKeyboard) input.focus(); // On a phone, the keyboard would cover the conversation.
}

/** Empties the draft of a place, and the box if it shows that place. */
export function discardDraft(target) {
  const dropped = draftOf(target).attachments;
  clearDraft(target);
  for (const { id } of dropped) contents.delete(id);
  deleteDraftFiles(dropped).catch(report);
  if (target !== place) return;
  input.value = "";
  attachments = [];
  fit();
  drawAttachments();
}

/** The message once its files have been read, or null if there is none that can be sent. */
export async function readyMessage() {
  await reading;
  if (blindness() || !(input.value.trim() || attachments.length)) return null;
  const files = new Map(attachments.map(({ id }) => [id, contents.get(id)]));
  return { question: input.value, attachments, files };
}

export function setAnswering(isAnswering) {
  const [send, stop] = [byId("send"), byId("stop")];
  if (send.hidden === isAnswering) return;
  if (document.activeElement?.matches("#send, #stop")) focusComposer();
  send.hidden = isAnswering;
  stop.hidden = !isAnswering;
  const shown = isAnswering ? stop : send;
  shown.disabled = true;
  setTimeout(() => (shown.disabled = false), STOP_DELAY_MS);
}

input.addEventListener("input", () => {
  fit();
  save();
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

// A spreadsheet's cells are on the clipboard both as text and as a picture, and mean the text.
input.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});

addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});

addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
  focusComposer();
});

modelEvents.addEventListener("change", () => showError(blindness(), byId("cannot-see")));
