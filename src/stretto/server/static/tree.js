// A conversation is a tree of turns, and a turn is a question with its answer. Editing or
// regenerating adds a sibling, which is called a version, so neither of them loses anything.
//
// conversation: { id, title, created, updated, leaf, turns }
//   leaf: the id of a turn in the branch that is shown
// turn: { id, parent, created, question, attachments, answer, reasoning, model, context, ending,
//         timings, first }
//   attachments: [{ id, name, kind }], where the kind is "text" or "picture"
//   ending: "stop", "length", "context", "stopped" or "interrupted", or null while it is written
//   first: the id of the oldest turn that the model saw, or null if it saw them all

import { newId } from "./database.js";

const TITLE_LENGTH = 60;

export const UNANSWERED = {
  answer: "",
  reasoning: "",
  model: "",
  context: 0,
  ending: null,
  timings: null,
};

export function newTurn(parent, question, attachments) {
  const created = Date.now();
  return { id: newId(), parent, created, question, attachments, first: null, ...UNANSWERED };
}

export function newConversation(id, { question, attachments, created }) {
  const letters = [...(question.trim() || attachments[0].name).replace(/\s+/g, " ")];
  const title =
    letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
  return { id, title, created, updated: created, leaf: null, turns: [] };
}

export const turnOf = (conversation, id) => conversation?.turns.find((turn) => turn.id === id);
const childrenOf = (conversation, id) => conversation.turns.filter((turn) => turn.parent === id);
export const versionsOf = (conversation, turn) => childrenOf(conversation, turn.parent);

/** The turns from the first one to the one of this id. */
export function pathTo(conversation, id) {
  const turns = new Map(conversation?.turns.map((turn) => [turn.id, turn]));
  const path = [];
  for (let turn = turns.get(id); turn; turn = turns.get(turn.parent)) {
    path.unshift(turn);
    turns.delete(turn.id); // So a damaged record cannot make this loop for ever.
  }
  return path;
}

/** The path through a turn, which goes on through the newest version of each later one. */
export function branchOf(conversation, id = conversation?.leaf) {
  if (!conversation) return [];
  const path = pathTo(conversation, id);
  while (path.length < conversation.turns.length) {
    const next = childrenOf(conversation, path.at(-1)?.id ?? null).at(-1);
    if (!next) break;
    path.push(next);
  }
  return path;
}

/**
 * Removes a turn, and its other versions with all that followed them. The turns after it move up.
 * Returns the function that undoes it, which keeps whatever has been added since.
 */
export function removeTurn(conversation, id) {
  const turn = turnOf(conversation, id);
  if (!turn) return () => {};
  const others = versionsOf(conversation, turn).filter((each) => each !== turn);
  for (const each of others) others.push(...childrenOf(conversation, each.id));
  const removed = [turn, ...others];
  const moved = childrenOf(conversation, id);
  const { leaf } = conversation;
  conversation.turns = conversation.turns.filter((each) => !removed.includes(each));
  for (const child of moved) child.parent = turn.parent;
  if (!turnOf(conversation, leaf)) conversation.leaf = turn.parent;
  return (later) => {
    addTurns(later, removed);
    for (const child of moved) Object.assign(turnOf(later, child.id) ?? {}, { parent: id });
    later.leaf = leaf;
  };
}

/** Adds those of the turns that the conversation lacks, and returns their number. */
export function addTurns(conversation, turns) {
  const known = new Set(conversation.turns.map((turn) => turn.id));
  const added = structuredClone(turns.filter((turn) => !known.has(turn.id)));
  for (const turn of added) known.add(turn.id);
  for (const turn of added) if (!known.has(turn.parent)) turn.parent = null;
  conversation.turns = [...conversation.turns, ...added].sort((a, b) => a.created - b.created);
  return added.length;
}
