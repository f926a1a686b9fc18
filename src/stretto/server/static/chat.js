// The chat page: which conversation is open, and what its buttons do.
//
// The address says where the user is: "#conversation", "#conversation/turn" while that turn's
// question is being edited, and nothing for a new chat.

import { Answering, FullError } from "./answering.js";
import { KeyError } from "./api.js";
import { warmUpRenderer } from "./blocks.js";
import * as composer from "./composer.js";
import {
  conversationEvents,
  conversations,
  editConversation,
  extendConversation,
  loadConversations,
  readFiles,
} from "./conversations.js";
import { isPersistent, newId } from "./database.js";
import { byId, onActions, setChildren, setText, showError } from "./dom.js";
import { placesWithDrafts, readDraft } from "./drafts.js";
import { chooseModel, chosenModel, modelEvents, refreshModels, server } from "./models.js";
import { openModels } from "./models-dialog.js";
import { report, toast } from "./notices.js";
import { follow, stopFollowing } from "./scrolling.js";
import { areSettingsValid } from "./settings.js";
import { openSettings } from "./settings-dialog.js";
import { markCurrent } from "./sidebar.js";
import * as tree from "./tree.js";
import { TurnView } from "./turn.js";

const POLL_MS = 3000;

const answerings = new Map(); // by conversation. An answer goes on while another one is open.
const views = new Map(); // of the turns on the page, by their ids
let openId = ""; // of the conversation, or "" for a new one
let editedId = ""; // of the turn whose question is in the composer
let overflow = null; // { message, retry } after a prompt did not fit
let isStarting = false; // from a button's press until its answer is in `answerings`

const opened = () => conversations.get(openId);
const shownTurns = () =>
  tree.branchOf(opened(), answerings.get(openId)?.turn.id ?? (editedId || undefined));
const placeOf = (id, turnId) => (turnId ? `${id}/${turnId}` : id || "new");

function go(id, turnId = "") {
  const hash = id ? `#${placeOf(id, turnId)}` : "";
  if (hash !== location.hash) history.pushState(null, "", hash || location.pathname);
  route();
}

function route() {
  const [id, turnId = ""] = location.hash.slice(1).split("/");
  const previous = openId;
  openId = conversations.has(id) ? id : "";
  editedId = tree.turnOf(opened(), turnId) ? turnId : "";
  overflow = null;
  composer.showPlace(placeOf(openId, editedId));
  markCurrent(openId);
  if (openId !== previous) views.clear();
  draw();
  if (openId !== previous) follow();
}

// Drawing

function drawTurn(turn, turns) {
  const answering = answerings.get(openId);
  if (!views.has(turn.id)) views.set(turn.id, new TurnView(openId, turn, TURN_ACTIONS));
  const view = views.get(turn.id);
  if (answering?.turn.id === turn.id) view.showLive(answering);
  else view.show(turn);
  const versions = tree.versionsOf(opened(), turn);
  const isCutShort = Boolean(turn.answer) && !["stop", "context"].includes(turn.ending);
  view.showPlace({
    version: versions.indexOf(turn) + 1,
    versions: versions.length,
    canContinue: turn === turns.at(-1) && isCutShort,
    isEdited: turn.id === editedId,
    isOldestSeen: turn !== turns[0] && turn.id === turns.at(-1).first,
  });
  return view.node;
}

/** Says that the context is full, and offers the way on if there is one. */
function drawFullContext(turns) {
  const last = turns.at(-1);
  const hasRunOut = last?.ending === "context" && !answerings.has(openId) && !editedId;
  byId("full").hidden = !overflow && !hasRunOut;
  if (byId("full").hidden) return;
  const canDrop = Boolean(overflow) || (turns.length > 1 && last.first !== last.id);
  const size = last?.context.toLocaleString("en");
  const remedy = canDrop ? "" : " Ask something else, or raise the server's --ctx-size.";
  const message = `The context is full: the model holds ${size} tokens.${remedy}`;
  setText(byId("full").querySelector("span"), overflow?.message ?? message);
  byId("make-room").hidden = !canDrop;
}

function drawTitle() {
  document.title = [opened()?.title ?? chosenModel()?.id, "Stretto"].filter(Boolean).join(" · ");
}

function draw() {
  const turns = shownTurns();
  for (const id of views.keys()) if (!turns.some((turn) => turn.id === id)) views.delete(id);
  setChildren(
    byId("conversation"),
    turns.map((turn) => drawTurn(turn, turns)),
  );
  byId("conversation").classList.toggle("answering", answerings.has(openId));
  composer.setAnswering(answerings.has(openId));
  byId("editing").hidden = !editedId;
  drawFullContext(turns);
  drawTitle();
}

// Answering

/** Whether an answer can start. If the user must see to something first, this opens it. */
function isReady() {
  if (isStarting || answerings.has(openId)) return false;
  if (!areSettingsValid()) return void openSettings();
  if (server.models && !server.error && !chosenModel()) return void openModels();
  return true;
}

/** Runs the steps that lead to an answer, one such run at a time. */
async function starting(steps) {
  if (!isReady()) return;
  isStarting = true;
  try {
    if (!server.models) await refreshModels();
    await steps();
  } catch (error) {
    report(error);
  } finally {
    isStarting = false;
  }
}

/**
 * Answers a stored turn. If the answer ends before any text, `takeBack` undoes what led to it.
 * `retry` starts the same again with room made, and is offered if the context is full.
 */
async function answer(id, path, { makeRoom, takeBack, retry }) {
  const model = chosenModel();
  if (model) chooseModel(model.id); // From now on, it does not change with what is loaded.
  const answering = new Answering(id, path, model);
  const showNews = () => id === openId && views.get(answering.turn.id)?.showLive(answering);
  answerings.set(id, answering);
  overflow = null;
  showError("");
  draw();
  follow();
  const error = await answering.run(makeRoom, showNews).catch((thrown) => thrown);
  const wasOpen = id === openId;
  if (!answering.hasText && (error || answering.isStopped)) await takeBack?.().catch(report);
  answerings.delete(id);
  if (error instanceof FullError && !makeRoom && path.length > 1 && wasOpen) {
    overflow = { message: error.summary, retry };
  } else if (error) {
    report(error);
  }
  draw();
  refreshModels();
}

/** The oldest turn that a new one sees. Left-out turns return only if the context has grown. */
function inheritedFirst({ first = null, context } = {}) {
  const model = chosenModel();
  return model?.defaults && model.max_input_tokens > context ? null : first;
}

/** Stores a new turn and answers it. A turn that gets no text at all is taken back. */
async function addTurn(turn, { files, makeRoom, afterTakingBack, retry }) {
  const id = openId || newId();
  const { leaf = null } = opened() ?? {};
  const add = (conversation) => {
    tree.addTurns(conversation, [turn]);
    Object.assign(conversation, { leaf: turn.id, updated: turn.created });
  };
  await extendConversation(opened() ?? tree.newConversation(id, turn), add, files);
  const takeBack = async () => {
    await editConversation(id, (conversation) => {
      if (conversation.turns.some((each) => each.parent === turn.id)) return; // from another tab
      conversation.turns = conversation.turns.filter((each) => each.id !== turn.id);
      conversation.leaf = leaf;
    });
    await afterTakingBack?.(id);
  };
  go(id);
  const path = tree.pathTo(opened(), turn.id);
  answer(id, path, { makeRoom: makeRoom || Boolean(turn.first), takeBack, retry });
}

function send(makeRoom = false) {
  return starting(async () => {
    const message = await composer.readyMessage();
    if (!message) return;
    const { question, attachments, files } = message;
    const [place, edited] = [placeOf(openId, editedId), editedId];
    const parent = edited
      ? tree.turnOf(opened(), edited).parent
      : (shownTurns().at(-1)?.id ?? null);
    const turn = tree.newTurn(parent, question, attachments);
    turn.first = inheritedFirst(tree.turnOf(opened(), parent));
    const giveBack = async (id) => {
      const remains = conversations.has(id);
      if (edited && id === openId) go(id, edited);
      await composer.addToDraft(
        remains ? placeOf(id, edited) : "new",
        question,
        attachments,
        files,
      );
    };
    composer.discardDraft(place);
    try {
      await addTurn(turn, { files, makeRoom, afterTakingBack: giveBack, retry: () => send(true) });
    } catch (error) {
      composer.addToDraft(place, question, attachments, files).catch(() => {}); // The storage failed.
      throw error;
    }
  });
}

/** `first` is the oldest turn to send, where the user has asked to make room. */
function regenerate(old, first) {
  return starting(() => {
    const turn = tree.newTurn(old.parent, old.question, old.attachments);
    const oldest = first ?? inheritedFirst(old);
    turn.first = oldest === old.id ? turn.id : oldest; // The new version takes the old one's place.
    return addTurn(turn, { retry: () => regenerate(old, nextFirst(old)) });
  });
}

function continueAnswer(turn, first) {
  return starting(() => {
    const continued = { ...turn, first: first ?? turn.first };
    const path = [...tree.pathTo(opened(), turn.parent), continued];
    const retry = () => continueAnswer(turn, nextFirst(turn));
    answer(openId, path, { makeRoom: Boolean(continued.first), retry });
  });
}

/** The turn after the oldest one that this turn saw. The server leaves out more if it must. */
function nextFirst(turn) {
  const ids = tree.pathTo(opened(), turn.id).map((each) => each.id);
  return ids[Math.max(0, ids.indexOf(turn.first)) + 1] ?? turn.id;
}

function makeRoom() {
  if (overflow) return overflow.retry();
  const last = shownTurns().at(-1);
  return (last.answer ? continueAnswer : regenerate)(last, nextFirst(last));
}

// The buttons of a turn

async function edit({ id, question, attachments }) {
  const conversationId = openId;
  const place = placeOf(conversationId, id);
  if (!readDraft(place)) {
    const stored = await readFiles(conversationId, attachments);
    await composer.addToDraft(place, question, attachments, stored);
  }
  go(conversationId, id);
  byId("message").focus();
}

function cancelEditing() {
  composer.discardDraft(placeOf(openId, editedId));
  go(openId);
}

async function deleteTurn(turn) {
  const before = opened();
  let restore = () => {};
  const files = await editConversation(before.id, (conversation) => {
    restore = tree.removeTurn(conversation, turn.id);
  });
  toast("Deleted the turn", async () => {
    await extendConversation(before, restore, files);
    go(before.id);
  });
}

function showVersion(turn, step) {
  const versions = tree.versionsOf(opened(), turn);
  const other = versions[versions.findIndex((each) => each.id === turn.id) + step];
  stopFollowing();
  go(openId);
  return editConversation(openId, (conversation) => (conversation.leaf = other.id));
}

const TURN_ACTIONS = {
  edit: (turn) => edit(turn).catch(report),
  regenerate: (turn) => regenerate(turn),
  continue: (turn) => continueAnswer(turn),
  delete: (turn) => deleteTurn(turn).catch(report),
  previous: (turn) => showVersion(turn, -1).catch(report),
  next: (turn) => showVersion(turn, 1).catch(report),
};

// Events

let lastServerError; // undefined before the first attempt, and null after one that succeeded

function onModelsChanged() {
  const { error } = server;
  if (error instanceof KeyError && !(lastServerError instanceof KeyError)) report(error);
  if (lastServerError && !error) {
    if (byId("error").textContent === lastServerError.message) showError("");
    for (const view of views.values()) view.retryRendering();
  }
  if (!error && lastServerError !== null) warmUpRenderer();
  lastServerError = error;
  byId("get-model").hidden = !server.models || Boolean(chosenModel());
  drawTitle();
}

function onConversationsChanged() {
  for (const [id, answering] of answerings) {
    if (!tree.turnOf(conversations.get(id), answering.turn.id)) answering.stop();
  }
  if (openId && !opened()) {
    // It was deleted, perhaps in another tab. What was being typed moves on to a new chat.
    const [id, turnId] = [openId, editedId];
    history.replaceState(null, "", location.pathname);
    composer.moveDraft(placeOf(id, turnId), "new");
    route();
  } else if (editedId && !tree.turnOf(opened(), editedId)) {
    composer.moveDraft(placeOf(openId, editedId), openId);
    go(openId);
  } else {
    draw();
  }
}

/** A deleted conversation's draft is kept until the next start, in case the deletion is undone. */
async function discardOrphanedDrafts() {
  if (!(await isPersistent())) return;
  for (const place of placesWithDrafts()) {
    if (place !== "new" && !conversations.has(place.split("/")[0])) composer.discardDraft(place);
  }
}

/** The list of models is asked for again and again, so that the page follows a restart. */
function poll() {
  const isIdle = !document.hidden && !answerings.size;
  if (isIdle && !(server.error instanceof KeyError)) refreshModels();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
// The second click of a double click lands on whichever button has taken the first one's place.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

onActions(document.body, {
  stop: () => answerings.get(openId)?.stop(),
  "make-room": makeRoom,
  "cancel-editing": cancelEditing,
  "get-model": openModels,
  "new-chat"() {
    showError("");
    go("");
    composer.focusComposer();
  },
});

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open]")) return;
  if (editedId) cancelEditing();
  else answerings.get(openId)?.stop();
});

addEventListener("popstate", () => {
  showError("");
  route();
});
addEventListener("pageshow", ({ persisted }) => persisted && loadConversations().catch(report));
document.addEventListener("visibilitychange", poll);
modelEvents.addEventListener("change", onModelsChanged);
setInterval(poll, POLL_MS);
refreshModels();

await loadConversations().then(discardOrphanedDrafts).catch(report);
conversationEvents.addEventListener("change", onConversationsChanged);
route();
byId("composer").inert = false;
if (!document.querySelector("dialog[open]")) composer.focusComposer();
byId("not-kept").hidden = await isPersistent();
