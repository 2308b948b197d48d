// Lists the chats. On a narrow screen the list is a drawer.

import { byId, element, iconButton, setChildren } from "./dom.js";
import { listChats } from "./storage.js";

const opener = byId("open-sidebar");
let rows = new Map(); // by the chat's id

opener.onclick = () => setDrawer(true);
byId("close-sidebar").onclick = byId("shade").onclick = closeDrawer;
matchMedia("(max-width: 760px)").onchange = closeDrawer;

function setDrawer(isOpen) {
  document.body.classList.toggle("drawer", isOpen);
  document.querySelector("main").inert = isOpen;
  opener.setAttribute("aria-expanded", isOpen);
  (isOpen ? byId("new-chat") : opener).focus();
}

/** Returns whether it was open. */
export function closeDrawer() {
  const isOpen = document.body.classList.contains("drawer");
  if (isOpen) setDrawer(false);
  return isOpen;
}

function rowOf({ id, title }, onDelete) {
  const link = element("a", {
    href: `#${id}`,
    title,
    dir: "auto",
    onclick: () => void closeDrawer(),
  });
  link.append(title);
  const remove = iconButton("delete", `Delete “${title}”`, () => {
    if (confirm(`Delete “${title}”? This cannot be undone.`)) onDelete(id);
  });
  return element("li", {}, link, remove);
}

export async function showChats(currentId, onDelete) {
  const chats = await listChats();
  rows = new Map(chats.map((chat) => [chat.id, rows.get(chat.id) ?? rowOf(chat, onDelete)]));
  setChildren(byId("chats"), [...rows.values()]);
  for (const [id, row] of rows) row.firstChild.setAttribute("aria-current", id === currentId);
}
