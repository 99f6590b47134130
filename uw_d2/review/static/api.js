// Requests to the server. Writes are sent one at a time and in order, while the page goes on.

import { getElement, showToast } from "./dom.js";

const RETRY_MILLISECONDS = 1000;

/** Dispatches "stale" when the page may differ from the server, and "change" after a write. */
export const serverEvents = new EventTarget();
export const connection = { surveyId: "", revision: "", pendingCount: 0, writeCount: 0 };
let isEnhanced = false;
let lastWrite = Promise.resolve();

export function buildUrl(path, parameters = {}) {
  return `api/${path}?${new URLSearchParams({ ...parameters, survey: connection.surveyId })}`;
}

/** Add to `parameters` of an image request whether to correct its color and contrast. */
export const addImageOptions = (parameters) => ({ ...parameters, enhance: Number(isEnhanced) });

/** Switch the color and contrast correction of all images, including those on the page. */
export function toggleEnhancement() {
  isEnhanced = !isEnhanced;
  getElement("enhance").ariaPressed = isEnhanced;
  for (const image of document.querySelectorAll("img[src*='api/']")) {
    image.src = image.src.replace(/enhance=\d/, `enhance=${Number(isEnhanced)}`);
  }
}

/** Resolves to the response's JSON. An error has `status` if the server answered. */
export async function fetchJson(path, parameters, options) {
  const response = await fetch(buildUrl(path, parameters), options);
  if (response.ok) return response.json();
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

/** Like `fetchJson`, but the result reflects every write that was queued before the call. */
export async function fetchAfterWrites(path, parameters) {
  await lastWrite;
  return fetchJson(path, parameters);
}

/** Queue a write. Resolves to the response, or to null after showing why it was refused. */
export function postJson(path, body) {
  connection.pendingCount++;
  connection.writeCount++;
  setSaveStatus("saving", "Saving…");
  const requestId = crypto.randomUUID();
  lastWrite = lastWrite.then(async () => {
    const content = await body;
    const result = content ? await sendUntilAnswered(path, content, requestId) : null;
    if (--connection.pendingCount === 0) setSaveStatus("saved", "Saved");
    if (result && result.previousRevision === connection.revision) {
      connection.revision = result.revision;
    }
    serverEvents.dispatchEvent(new Event(result ? "change" : "stale"));
    return result;
  });
  return lastWrite;
}

async function sendUntilAnswered(path, body, requestId) {
  const options = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, requestId }),
  };
  for (;;) {
    try {
      return await fetchJson(path, {}, options);
    } catch (error) {
      if (error.status) {
        showToast(`Not saved: ${error.message}`, { isError: true });
        return null;
      }
      setSaveStatus("offline", "Not saved: no connection");
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}

export function setSaveStatus(state, text) {
  Object.assign(getElement("save-status"), { className: state, textContent: text });
}

addEventListener("beforeunload", (event) => connection.pendingCount && event.preventDefault());
