// A photo with the regions that words or phrases matched drawn on it, and the buttons that choose among those.

import { PATIENCE, photoUrl } from "./api.js";
import { element } from "./dom.js";
import { noteFailure } from "./failed_photos.js";

export const THUMBNAIL_SIDE = 512;
export const PHOTO_SIDE = 1600;
export const COLOURS = ["#ffd43b", "#66d9e8", "#ff9ec4", "#8ce99a", "#ffa94d", "#c5b3ff", "#91c4ff", "#d8f56a"];

export const framedPhoto = (id, size, hasPhotos, retry) => framed(hasPhotos && photoUrl(id, size), id, retry);

// The frame takes the photo's shape, so that a box's fractions are percentages of it. `source` may be a promise.
// With `retry`, the photo is waited for at once, and a failure comes with a button. Without, it is tried again unasked.
export function framed(source, id, retry) {
  if (!source) return element("span", { className: "frame" }, element("span", { className: "absent" }, id));
  const photo = element("img", { loading: retry ? "eager" : "lazy", alt: id, draggable: false });
  const frame = element("span", { className: "frame" }, photo);
  const fail = () => {
    noteFailure(photo, !retry);
    if (frame.querySelector(".failed")) return;
    const button = retry && element("button", { type: "button", onclick: retry }, "Try again");
    const message = element("span", { role: retry ? "alert" : null }, "This photo cannot be loaded.");
    photo.after(element("span", { className: "absent failed" }, message, button || element("small", {}, id)));
  };
  const timer = retry && setTimeout(fail, 1000 * PATIENCE);
  photo.onerror = fail;
  photo.onload = () => {
    clearTimeout(timer);
    frame.querySelector(".failed")?.remove();
    frame.style.setProperty("--shape", photo.naturalWidth / photo.naturalHeight);
    frame.classList.add("loaded");
  };
  Promise.resolve(source).then((url) => (url ? (photo.src = url) : fail()));
  return frame;
}

export const phrasesOf = (hit) => hit.reasons?.phrases ?? [];

// A hit's phrases, or else its words without the punctuation. Those that matched the same region get the same colour.
// A phrase may have no box.
export function colouredWords(hit) {
  const phrases = phrasesOf(hit).map(({ phrase, ...match }) => ({ word: phrase, ...match }));
  const words = phrases.length ? phrases : (hit.words ?? []).filter(({ word }) => /[^\p{P}\s]/u.test(word));
  const regions = [...new Set(words.map(({ box }) => String(box)))];
  return words.map((match) => ({ ...match, colour: COLOURS[regions.indexOf(String(match.box)) % COLOURS.length] }));
}

// Draws each region once, labelled with all of its words.
export function drawRegions(frame, words) {
  for (const old of frame.querySelectorAll(".box, .label")) old.remove();
  for (const wordsOfRegion of Map.groupBy(words.filter(({ box }) => box), ({ box }) => String(box)).values()) {
    const box = element("span", { className: "box" });
    const label = element("span", { className: "label" }, [...new Set(wordsOfRegion.map(({ word }) => word))].join(" · "));
    for (const part of [box, label]) {
      ["--x1", "--y1", "--x2", "--y2"].forEach((name, side) => part.style.setProperty(name, wordsOfRegion[0].box[side]));
      part.style.setProperty("--colour", wordsOfRegion[0].colour);
    }
    for (const part of [box, label]) part.classList.toggle("minor", wordsOfRegion[0].order < 0);
    frame.append(box, label);
  }
}

// Regions overlap and share corners, so each label moves down (up, at the bottom) until it covers no other.
export function separateLabels(frame) {
  const bounds = frame.getBoundingClientRect();
  const placed = [];
  for (const label of frame.querySelectorAll(".label")) {
    label.style.translate = "";
    const { left, top, width, height } = label.getBoundingClientRect();
    const x = Math.min(left, bounds.right - width);
    const fits = (y) =>
      y >= bounds.top - 1 &&
      y + height <= bounds.bottom + 1 &&
      placed.every((other) => other.left >= x + width || other.right <= x || other.top >= y + height || other.bottom <= y);
    const steps = Array.from({ length: Math.ceil(bounds.height / 2) }, (_, step) => 2 * step);
    const y = [...steps.map((step) => top + step), ...steps.map((step) => top - step)].find(fits) ?? top;
    label.style.translate = `${x - left}px ${y - top}px`;
    placed.push({ left: x, right: x + width, top: y, bottom: y + height });
  }
}

// Pointing at a word shows it, and pressing it keeps it shown. `show` gets the word's place, or null for none.
export function wordButtons(words, show) {
  let pinned = null;
  const buttons = words.map(({ word }, place) =>
    element("button", {
      type: "button",
      textContent: word,
      ariaPressed: "false",
      onpointerenter: () => show(place),
      onpointerleave: () => show(pinned),
      onclick() {
        pinned = pinned === place ? null : place;
        buttons.forEach((button, other) => (button.ariaPressed = String(other === pinned)));
        show(pinned);
      },
    }),
  );
  return buttons;
}
