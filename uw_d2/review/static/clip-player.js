// A dialog that loops a few seconds of video around a track, with the track's box.

import { addImageOptions, buildUrl, fetchJson } from "./api.js";
import { formatTime, getElement } from "./dom.js";
import { formatPosition, getClassColor, survey } from "./survey.js";

export const clipDialog = getElement("clip");
const canvas = clipDialog.querySelector("canvas");
const slider = clipDialog.querySelector("input");
const message = getElement("clip-message");
let currentTrack, abortController, timer;
let frames = [];

const getTrackParameters = ({ deployment, id }) => addImageOptions({ deployment, track: id });
export const getThumbnailUrl = (track) => buildUrl("thumbnail", getTrackParameters(track));

async function loadImage(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  return image;
}

function drawFrame({ image, box, time }) {
  Object.assign(canvas, { width: image.naturalWidth, height: image.naturalHeight });
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0);
  clipDialog.querySelector("output").textContent = time == null ? "" : formatTime(time);
  if (!box) return;
  const unit = Math.max(canvas.width, canvas.height) / 400;
  const [left, top, right, bottom] = box.map(
    (value, index) => value * (index % 2 ? canvas.height : canvas.width),
  );
  context.roundRect(
    left - 2 * unit,
    top - 2 * unit,
    right - left + 4 * unit,
    bottom - top + 4 * unit,
    2 * unit,
  );
  for (const [strokeStyle, lineWidth] of [
    ["#000a", 2 * unit],
    [getClassColor(currentTrack.label), unit],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke();
  }
}

function pausePlayback() {
  clearInterval(timer);
  timer = null;
}

export function togglePlayback() {
  if (timer || frames.length < 2) return pausePlayback();
  const frameInterval = (1000 * (frames.at(-1).time - frames[0].time)) / (frames.length - 1);
  timer = setInterval(() => {
    slider.value = (slider.valueAsNumber + 1) % frames.length;
    drawFrame(frames[slider.valueAsNumber]);
  }, frameInterval);
}

function stopClip() {
  pausePlayback();
  abortController?.abort();
  [currentTrack, frames] = [null, []];
}

/** Open the dialog for `track`. If it already shows that track, update only the title. */
export async function showClip(track) {
  const { name, isVideo } = survey.deployments[track.deployment];
  const position = formatPosition(track.deployment, track.position);
  getElement("clip-title").textContent = `${track.label} · ${name} · ${position}`;
  Object.assign(getElement("clip-status"), {
    textContent: track.status,
    className: `badge ${track.status}`,
  });
  if (!clipDialog.open) clipDialog.showModal();
  clipDialog.focus();
  if (track === currentTrack) return;
  stopClip();
  currentTrack = track;
  const { signal } = (abortController = new AbortController());
  const parameters = getTrackParameters(track);
  getElement("clip-timeline").hidden = !isVideo;
  canvas.getContext("2d").reset();
  message.textContent = "Loading…";
  try {
    // One frame comes first, since a clip takes longer to decode.
    for (const path of isVideo ? ["track-frame", "track-clip"] : ["track-frame"]) {
      const clip = await fetchJson(path, parameters, { signal });
      const loaded = await Promise.all(
        clip.frames.map(async (frame) => ({ ...frame, image: await loadImage(frame.image) })),
      );
      signal.throwIfAborted();
      frames = loaded;
      Object.assign(slider, { max: frames.length - 1, value: 0 });
      message.textContent = "";
      drawFrame(frames[0]);
    }
    togglePlayback();
  } catch (error) {
    if (!signal.aborted) message.textContent = error.message;
  }
}

export function reloadClip() {
  const track = currentTrack;
  stopClip();
  if (track) showClip(track);
}

slider.addEventListener("input", () => {
  pausePlayback();
  if (frames.length) drawFrame(frames[slider.valueAsNumber]);
});
canvas.addEventListener("click", togglePlayback);
clipDialog.addEventListener("close", () => clipDialog.open || stopClip());
