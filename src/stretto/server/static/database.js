// IndexedDB, or a stand-in that lasts as long as the page where the browser refuses it.
//
// "conversations" holds one record for each conversation, under its id. "files" holds the contents
// of attachments under [owner, id], so that saving an answer does not write its pictures again.

const NAME = "stretto";
const VERSION = 1;
const STORES = ["conversations", "files"];

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  const opened = await resultOf(request);
  opened.onversionchange = () => opened.close(); // An old tab must not block a later page's upgrade.
  return opened;
}

function storeInMemory() {
  const records = new Map();
  return {
    get: async (key) => structuredClone(records.get(String(key))),
    getAll: async () => structuredClone([...records.values()]),
    put: (record, key) => records.set(String(key), structuredClone(record)),
    delete: (key) => records.delete(String(key)),
  };
}

function storeIn(transaction, name) {
  const store = transaction.objectStore(name);
  return {
    get: (key) => resultOf(store.get(key)),
    getAll: () => resultOf(store.getAll()),
    put: (record, key) => store.put(record, key),
    delete: (key) => store.delete(key),
  };
}

const database = open().catch(() => null);
const inMemory = { conversations: storeInMemory(), files: storeInMemory() };
let lastInMemory = Promise.resolve();

export const isPersistent = async () => Boolean(await database);

/** Runs `work` on the stores, as one step among all tabs. It may await only the stores. */
export async function transact(mode, work) {
  const opened = await database;
  if (!opened) return (lastInMemory = lastInMemory.catch(() => {}).then(() => work(inMemory)));
  try {
    const transaction = opened.transaction(STORES, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(STORES.map((name) => [name, storeIn(transaction, name)]));
    const [result] = await Promise.all([work(stores), committed]);
    return result;
  } catch (error) {
    if (error?.name === "QuotaExceededError") {
      throw new Error("The browser's storage is full. Export and delete some conversations.");
    }
    throw new Error(`The browser's storage failed. Reload the page. (${error?.message})`);
  }
}

/** Unlike `crypto.randomUUID`, this also works on plain HTTP from another machine. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
