// What the server offers, and which model the next question goes to.

import { getJson, postJson } from "./api.js";
import { saveSetting, setting } from "./settings.js";

/** Sends "change" whenever `server` or the choice has changed. */
export const modelEvents = new EventTarget();

export const server = {
  models: null, // until the first answer
  pullRefusal: null, // why this page may not download models
  error: null, // of the latest attempt to list the models
};

let chosenName = setting("model"); // Each tab keeps its own choice.
let attempts = 0; // to list the models
let newestAnswered = 0;

const announce = () => modelEvents.dispatchEvent(new Event("change"));

export const stateOf = (model) => model.status.value;
export const canSee = (model) => Boolean(model.architecture?.input_modalities.includes("image"));
export const chatModels = () => (server.models ?? []).filter((model) => model.chats);

/** The user's choice if the server still has it, or else the model that answers soonest. */
export function chosenModel() {
  const models = chatModels();
  const loaded = models.find((model) => stateOf(model) === "loaded");
  return models.find((model) => model.id === chosenName) ?? loaded ?? models[0];
}

export function chooseModel(name) {
  chosenName = name;
  saveSetting("model", name);
  announce();
}

export async function refreshModels() {
  const attempt = ++attempts;
  let news;
  try {
    const { models, pull_refusal } = await getJson("/ui/models");
    news = { models, pullRefusal: pull_refusal, error: null };
  } catch (error) {
    news = { error };
  }
  if (attempt < newestAnswered) return;
  newestAnswered = attempt;
  Object.assign(server, news);
  announce();
}

/** The names of the models that this tab waits for, each with "loading" or "unloading". */
export const changing = new Map();

async function change(name, path, state) {
  changing.set(name, state);
  announce();
  try {
    await postJson(path, { model: name });
  } finally {
    changing.delete(name);
    await refreshModels();
  }
}

export const loadModel = (name) => change(name, "/models/load", "loading");
export const unloadModel = (name) => change(name, "/models/unload", "unloading");
