// The Audit tab: the random sample in drawing order, since skipping frames would bias it.

import { connection, fetchAfterWrites, postJson } from "./api.js";
import { createButtons } from "./commands.js";
import { CountAudit } from "./count-audit.js";
import { CoverAudit } from "./cover-audit.js";
import { createElement, getElement, setTabProgress, showToast } from "./dom.js";
import {
  getPanelOptions,
  initializePanel,
  renderEstimates,
  setPanelMode,
} from "./estimates-panel.js";
import { prefetchFrame } from "./frame-stage.js";
import { addClass, formatPosition, survey } from "./survey.js";

const INITIAL_FRAME_COUNT = 60;
const ADDITIONAL_FRAME_COUNT = 20;

const getLocation = () => ({ tab: "audit", mode, index: frameIndex });
const audits = {
  counts: new CountAudit(getElement("count-editor"), openNextFrame, getLocation),
  cover: new CoverAudit(getElement("cover-editor"), openNextFrame, getLocation),
};
/** {id, deployment, position, counts, points}, where `counts` are the verified [class, count]. */
const frames = [];
let modes = [];
let mode;
let frameIndex = 0;
let canEnlarge = false;

const findUncheckedIndex = () =>
  frames.findIndex((frame) => !audits[mode].constructor.isChecked(frame));

async function loadAudit() {
  const [requestedMode, { writeCount }] = [mode, connection];
  const audit = await fetchAfterWrites("audit", getPanelOptions(mode));
  if (writeCount !== connection.writeCount || requestedMode !== mode) return false;
  audit.frames.forEach((frame, index) => Object.assign((frames[index] ??= {}), frame));
  frames.length = audit.frames.length;
  for (const { counts, points } of frames) {
    for (const [label] of counts) addClass(label);
    for (const { label } of points) if (label != null) addClass(label, survey.coverClasses);
  }
  canEnlarge = frames.length < audit.totalCount;
  renderEstimates(audit.estimates, mode);
  render();
  return true;
}

function render() {
  const checkedCount = frames.filter(audits[mode].constructor.isChecked).length;
  setTabProgress(
    "audit",
    checkedCount,
    frames.length,
    frames.length ? `${checkedCount} of ${frames.length}` : "not started",
  );
  getElement("audit").classList.toggle("empty", !frames.length);
  getElement("audit-empty").hidden = frames.length > 0;
  getElement("enlarge-audit").disabled = !canEnlarge;
  const frame = frames[frameIndex];
  if (!frame) return;
  const state = audits[mode].constructor.isChecked(frame) ? " · checked" : "";
  const subtitle = `${survey.deployments[frame.deployment].name} · ${formatPosition(frame.deployment, frame.position)}${state}`;
  getElement("audit-title").replaceChildren(
    `Frame ${frameIndex + 1} of ${frames.length}`,
    createElement("small", {}, subtitle),
  );
}

function openFrame(index) {
  if (!frames[index]) return;
  frameIndex = index;
  audits[mode].open(frames[index]);
  prefetchFrame(frames[index + 1]);
  render();
}

function openFirstUncheckedFrame() {
  const index = findUncheckedIndex();
  openFrame(index < 0 ? frameIndex : index);
}

function openNextFrame() {
  if (findUncheckedIndex() >= 0) return openFirstUncheckedFrame();
  showToast(
    `All ${frames.length} frames are checked.${canEnlarge ? " Draw more for narrower intervals." : ""}`,
  );
  render();
}

function setMode(newMode) {
  mode = newMode;
  for (const [name, audit] of Object.entries(audits)) audit.viewport.hidden = name !== mode;
  for (const button of getElement("audit-modes").children)
    button.ariaCurrent = button.dataset.mode === mode;
  getElement("audit-hint").textContent = audits[mode].hint;
  getElement("audit-commands").replaceChildren(...createButtons(getFrameCommands()));
  setPanelMode(mode, loadAudit);
}

function switchMode(newMode) {
  setMode(newMode);
  openFirstUncheckedFrame();
  loadAudit();
}

async function enlargeAudit() {
  const frameCount = frames.length ? frames.length + ADDITIONAL_FRAME_COUNT : INITIAL_FRAME_COUNT;
  const isFinished = findUncheckedIndex() < 0;
  if ((await postJson("audit-size", { frameCount })) && (await loadAudit()) && isFinished)
    openFirstUncheckedFrame();
}

function stepFrame(key) {
  const [index, uncheckedIndex] = [frameIndex + (key === "." ? 1 : -1), findUncheckedIndex()];
  if (uncheckedIndex < 0 || index <= uncheckedIndex || index < frameIndex) openFrame(index);
  else showToast("Check this frame first: skipping frames would bias the estimates.");
}

function getFrameCommands() {
  return [
    { keys: [","], label: "Back", button: "plain", run: stepFrame },
    { keys: ["."], label: "Next frame, up to the first unchecked one", run: stepFrame },
    ...audits[mode].commands,
    {
      keys: ["V"],
      label: "Switch between counts and cover",
      run: () => switchMode(modes.at(modes.indexOf(mode) - 1)),
    },
    { keys: ["Shift+D"], label: `Draw ${ADDITIONAL_FRAME_COUNT} more frames`, run: enlargeAudit },
  ];
}

export const auditView = {
  initialize() {
    modes = [survey.classes.length && "counts", survey.coverClasses.length && "cover"].filter(
      Boolean,
    );
    getElement("audit-modes").hidden = modes.length < 2;
    for (const button of getElement("audit-modes").children)
      button.onclick = () => switchMode(button.dataset.mode);
    getElement("start-audit").onclick = getElement("enlarge-audit").onclick = enlargeAudit;
    initializePanel(survey.sites, loadAudit);
    setMode(modes[0]);
  },

  getCommands: () =>
    frames.length
      ? getFrameCommands()
      : [{ keys: ["Enter"], label: "Draw the sample", run: enlargeAudit }],

  async show() {
    await loadAudit();
    openFirstUncheckedFrame();
  },

  async refresh({ isVisible }) {
    const hadFrames = frames.length > 0;
    const isLoaded = await loadAudit();
    if (isVisible && hadFrames) await audits[mode].refresh();
    else if (isVisible) openFirstUncheckedFrame();
    return isLoaded;
  },

  async restoreLocation(location) {
    setMode(location.mode);
    audits[mode].stage.setLoading();
    await loadAudit();
    openFrame(location.index);
  },
};
