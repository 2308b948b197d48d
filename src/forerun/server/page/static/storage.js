// Keeps chats in IndexedDB, and tells other tabs of each change.
//
// Each message is a record of its own, and a chat's record is changed field by field within a
// transaction. So two tabs never write over each other's work.

import { warn } from "./dom.js";

const otherTabs = new BroadcastChannel("forerun");
const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("forerun", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["chat", "id"] });
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
let hasWarned = false;

const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]); // An array sorts after any string.

/** Runs `work` in one transaction. Resolves to what it returns, or to null if storage fails. */
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(["chats", "messages"], mode);
    const result = work(transaction.objectStore("chats"), transaction.objectStore("messages"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return result;
  } catch (error) {
    if (!hasWarned) warn(`This browser cannot keep your chats (${error?.name ?? "aborted"}).`);
    hasWarned = true;
    return null;
  }
}

/** Resolves to whether the change was stored. */
async function change(id, work) {
  const isStored = (await transact("readwrite", work)) !== null;
  if (isStored) otherTabs.postMessage(id);
  return isStored;
}

/** Calls `listener` with the id of each chat that another tab changes. */
export function onChange(listener) {
  otherTabs.onmessage = (event) => listener(event.data);
}

export async function listChats() {
  const request = await transact("readonly", (chats) => chats.getAll());
  return (request?.result ?? []).sort((a, b) => b.updated - a.updated);
}

/** Resolves to a chat's record, which is undefined if it has none, and its messages. */
export async function loadChat(id) {
  const requests = await transact("readonly", (chats, messages) => [
    chats.get(id),
    messages.getAll(messagesOf(id)),
  ]);
  return requests && { record: requests[0].result, messages: requests[1].result };
}

export function createChat(record, firstMessages) {
  return change(record.id, (chats, messages) => {
    chats.put(record);
    for (const message of firstMessages) messages.put(message);
  });
}

/** Changes some of a chat's fields, and stores messages. A chat that was deleted stays so. */
export function updateChat(id, fields, changedMessages) {
  return change(id, (chats, messages) => {
    chats.get(id).onsuccess = ({ target: { result: record } }) => {
      if (!record) return;
      chats.put({ ...record, ...fields });
      for (const message of changedMessages) messages.put(message);
    };
  });
}

export function deleteChat(id) {
  return change(id, (chats, messages) => {
    chats.delete(id);
    messages.delete(messagesOf(id));
  });
}
