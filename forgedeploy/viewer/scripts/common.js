"use strict";
// The page's data, DOM helpers, and the formatting of results.
//
// A record describes one image. It has `name`, and optionally:
// - directory, page, sha256, score, forged, width, height, regions, columns;
// - error, skipped, pendingStatus;
// - label (the ground truth), errorType and f1, in an evaluation;
// - imageUrls, with the inline images: preview and probabilityMap (downscaled), mask and groundTruth (full resolution);
// - linkedFiles, with a {url, version} for each of original, heatmap and maskArchive. See linked_files.js.

const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const records = data.records.map((record, id) => Object.assign(record, { id }));

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const getTitle = record => record.name + (record.page ? `, page ${record.page}` : "");
const getPath = record => (record.directory ? `${record.directory}/` : "") + record.name;
const isScored = record => record.score !== undefined;

// Uses `aria-disabled`, because a button with the `disabled` attribute loses the keyboard focus.
function setEnabled(button, isEnabled) {
  button.setAttribute("aria-disabled", !isEnabled);
}

function addClickHandler(button, handler) {
  button.addEventListener("click", () => button.getAttribute("aria-disabled") === "true" || handler());
}

// The first click of a double click may replace the control under the pointer. The second must not activate its replacement.
let lastClickedControl = null;
addEventListener("click", event => {
  if (!event.detail) return; // A key or a script generated the event.
  const control = event.target.closest("a, button");
  if (event.detail > 1 && control && control !== lastClickedControl) {
    event.preventDefault();
    event.stopPropagation();
  }
  lastClickedControl = control;
}, { capture: true });

// Formats `score` and the threshold with enough decimal digits (3 to 12) to distinguish them.
function formatScoreAndThreshold(score) {
  let digits = 3;
  while (digits < 12 && score !== data.threshold && score.toFixed(digits) === data.threshold?.toFixed(digits)) digits++;
  return [score.toFixed(digits), data.threshold?.toFixed(digits)];
}

function appendVerdict(parent, record) {
  const line = appendElement(parent, "span");
  if (!isScored(record)) {
    line.textContent = record.pendingStatus ?? record.error;
    line.className = record.pendingStatus || record.skipped ? "muted" : "danger";
    return;
  }
  const [score, threshold] = formatScoreAndThreshold(record.score);
  if (threshold === undefined) {
    line.textContent = `No verdict · score ${score}`;
  } else {
    appendElement(line, "span", { textContent: record.forged ? "Flagged" : "Not flagged", className: record.forged ? "danger" : "" });
    line.append(` · score ${score}, ${record.forged ? "above" : "not above"} the threshold of ${threshold}`);
    const gauge = appendElement(parent, "span", { className: record.forged ? "gauge flagged" : "gauge" });
    appendElement(gauge, "i").style.width = `${100 * record.score}%`;
    appendElement(gauge, "b").style.left = `${100 * data.threshold}%`;
  }
  if (record.label) {
    const groundTruthLine = appendElement(parent, "span");
    if (record.errorType) appendElement(groundTruthLine, "span", { textContent: `${record.errorType}: `, className: "danger" });
    groundTruthLine.append(`known to be ${record.label}${record.f1 === undefined ? "" : `, pixel F1 ${record.f1.toFixed(2)}`}`);
  }
}

// Returns the image of the first of `urls` that loads, or null.
async function loadFirstImage(...urls) {
  for (const src of urls.filter(Boolean)) {
    const image = new Image();
    const loaded = await new Promise(resolve => Object.assign(image, { onload: () => resolve(true), onerror: () => resolve(false), alt: "", src }));
    if (loaded) return image;
  }
  return null;
}

// Returns the levels (0 to 255, row-major) of the grayscale `image`, resized to `width` by `height`.
function readGrayLevels(image, width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height).data;
  const levels = new Uint8Array(width * height);
  for (let i = 0; i < levels.length; i++) levels[i] = pixels[4 * i];
  return levels;
}

const exceedsThreshold = (level, threshold) => level > 255 * threshold;
