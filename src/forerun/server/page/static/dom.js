// Makes the small elements that the rest of the page is built from.

const SVG = "http://www.w3.org/2000/svg";
const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);

/** Makes an element. Children that are strings become text, and never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, onclick };
  const button = element("button", properties, icon(name));
  button.setAttribute("aria-label", label);
  return button;
}

/** Sets an element's text. Text that stays the same, or only grows, keeps its selection. */
export function setText(target, text) {
  const node = target.firstChild;
  if (node && text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else target.textContent = text;
}

/** Makes `children` the children of `parent`. Those that stay are not moved, so they keep focus. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (present !== child) parent.insertBefore(child, present);
  });
}

/** Has a screen reader say something. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Shows a failure that belongs to no answer. */
export function warn(text) {
  const notice = byId("notice");
  notice.firstElementChild.textContent = text;
  notice.lastElementChild.onclick = () => (notice.hidden = true);
  notice.hidden = false;
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(getText()))) return warn("The browser did not allow copying.");
    announce("Copied.");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), COPIED_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came over plain HTTP from another machine has only the older way.
    const focused = document.activeElement;
    const field = element("textarea", { className: "unseen", value: text, readOnly: true });
    document.body.appendChild(field).select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused?.focus();
    return isCopied;
  }
}
