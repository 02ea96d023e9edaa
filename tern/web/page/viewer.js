// One result at a time, large, with every word's region.

import { $ } from "./dom.js";
import { colouredWords, drawRegions, framedPhoto, separateLabels, wordButtons } from "./regions.js";

const PHOTO_SIDE = 1600;
const resizing = new ResizeObserver((changes) => changes.forEach(({ target }) => separateLabels(target)));

export function view(hits, place, options) {
  const hit = hits[place];
  const words = colouredWords(hit);
  const frame = framedPhoto(hit.id, PHOTO_SIDE, options.hasPhotos);
  const show = (chosen) => {
    frame.classList.toggle("spotlit", chosen !== null);
    drawRegions(frame, chosen === null ? words : [words[chosen]]);
    separateLabels(frame);
  };
  const buttons = wordButtons(words, show);
  buttons.forEach((button, own) => {
    button.style.setProperty("--colour", words[own].colour);
    button.title = `cosine ${words[own].cosine.toFixed(2)}`;
  });

  if ($("viewer-words").contains(document.activeElement)) $("close").focus();
  $("viewer-name").textContent = hit.id;
  $("viewer-facts").textContent = `${place + 1} of ${hits.length} · score ${hit.score.toFixed(3)}`;
  $("viewer-words").replaceChildren(...buttons);
  $("stage").replaceChildren(frame);
  $("previous").onclick = () => view(hits, (place || hits.length) - 1, options);
  $("next").onclick = () => view(hits, (place + 1) % hits.length, options);
  $("viewer-similar").onclick = () => options.findSimilar(hit.id);
  if (!$("viewer").open) $("viewer").showModal();
  show(null);
  resizing.disconnect();
  resizing.observe(frame);
}

export const closeViewer = () => $("viewer").close();

$("close").onclick = closeViewer;
$("viewer").onclick = ({ target }) => target === $("viewer") && closeViewer(); // the backdrop
$("viewer").onkeydown = ({ key, altKey, metaKey }) => {
  if (altKey || metaKey) return; // the browser's back and forward
  if (key === "ArrowLeft") $("previous").click();
  if (key === "ArrowRight") $("next").click();
};
