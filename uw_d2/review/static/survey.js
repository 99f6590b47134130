// The survey's deployments and classes, which all views share.

import { createElement, formatTime } from "./dom.js";

export const survey = { deployments: [], sites: [], classes: [], coverClasses: [], colors: [] };

export function addClass(label, classes = survey.classes) {
  if (!classes.includes(label)) classes.push(label);
}

export function getClassColor(label, classes = survey.classes) {
  addClass(label, classes);
  return survey.colors[classes.indexOf(label) % survey.colors.length];
}

export function createSwatch(label, classes) {
  return createElement("i", {
    class: "swatch",
    style: { "--color": getClassColor(label, classes) },
  });
}

/** Format a `position`: seconds in a video, or the frame number in an image set. */
export function formatPosition(deploymentIndex, position) {
  return survey.deployments[deploymentIndex].isVideo
    ? formatTime(position)
    : `image ${position + 1}`;
}
