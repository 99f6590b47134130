// Element construction and formatting. Strings only ever become text nodes, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TOAST_MILLISECONDS = 4000;

export const getElement = (id) => document.getElementById(id);
export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

/** `attributes` may have `on<event>` listeners and `style`, an object of CSS properties. */
export function createElement(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return initializeElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function initializeElement(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

/** Assign only the `properties` that differ, since an assignment makes the browser repaint. */
export function updateProperties(element, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (element[name] !== value) element[name] = value;
  }
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Format `seconds` as M:SS.S. */
export function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export function setTabProgress(tabName, checkedCount, totalCount, text) {
  const tab = getElement(`${tabName}-tab`);
  tab.querySelector("small").textContent = text;
  Object.assign(tab.querySelector("progress"), { max: totalCount || 1, value: checkedCount });
}

let toastTimer;

export function showToast(message, { isError = false } = {}) {
  const toast = getElement("toast");
  toast.textContent = message;
  toast.classList.toggle("error", isError);
  // Reopening moves it above any dialog.
  toast.togglePopover(false);
  toast.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.togglePopover(false), TOAST_MILLISECONDS * (isError ? 2 : 1));
}
