// One result at a time, large: with the region of every phrase or word, or with its graph beside the query's.

import { image, originalUrl } from "./api.js";
import { details, nameOf, ownCaptions, showsGraph } from "./details.js";
import { $, element, report } from "./dom.js";
import { exampleOf } from "./example.js";
import { colouredObjects, drawGraph, pane } from "./graphs.js";
import { imageOf, titleOf } from "./listing.js";
import { MATCHED } from "./reasons.js";
import { PHOTO_SIDE, colouredWords, drawRegions, framed, framedPhoto, separateLabels, wordButtons } from "./regions.js";

const SWIPE = 50; // pixels
const resizing = new ResizeObserver((changes) => changes.forEach(({ target }) => separateLabels(target)));

// A scene has the `panes` of the stage, its `frames`, the `choices` of what to show alone, and `draw`.
function wordScene(hit, frame) {
  const words = colouredWords(hit);
  // The detector's objects that a text names are shown on request, since its numbers are checked against them.
  const objects = hit.reasons ? colouredObjects(hit.reasons, "object").filter(({ order }) => order >= 0) : [];
  const classes = [...Map.groupBy(objects, ({ order }) => order).values()];
  const draw = (chosen) => {
    frame.classList.toggle("spotlit", chosen !== null && chosen < words.length);
    drawRegions(frame, chosen === null ? words : (classes[chosen - words.length] ?? [words[chosen]]));
  };
  const choices = [
    ...words.map((word) => ({ ...word, title: `cosine ${word.cosine.toFixed(2)}` })),
    ...classes.map(([{ word, colour }]) => ({ word: `detected: ${word}`, colour })),
  ];
  return { panes: [frame], frames: [frame], choices, draw };
}

function graphScene({ reasons: graph }, frame, example) {
  const [asked, found] = ["query_object", "object"].map((side) => colouredObjects(graph, side));
  const paired = example && graph.global !== undefined;
  const sides = paired ? [[framed(example.source, example.name), asked], [frame, found]] : [[frame, found]];
  return {
    panes: paired ? sides.map(([sideFrame], place) => pane(sideFrame, place ? "Result" : "Query")) : [frame],
    frames: sides.map(([sideFrame]) => sideFrame),
    choices: asked.filter(({ order }) => order >= 0),
    draw: (chosen) => sides.forEach(([sideFrame, objects]) => drawGraph(sideFrame, objects, chosen)),
  };
}

function showStage(hit, { search, info }) {
  const frame = framedPhoto(imageOf(hit), PHOTO_SIDE, info.has_photos, () => showStage(hit, { search, info }));
  const scene = showsGraph(hit) ? graphScene(hit, frame, exampleOf(search, info, PHOTO_SIDE)) : wordScene(hit, frame);
  const { panes, frames, choices, draw } = scene;
  const show = (chosen) => (draw(chosen), frames.forEach(separateLabels));
  const buttons = wordButtons(choices, show);
  buttons.forEach((button, place) => {
    button.style.setProperty("--colour", choices[place].colour);
    button.title = choices[place].title ?? "";
  });
  $("viewer-words").replaceChildren(...buttons);
  $("stage").replaceChildren(...panes);
  if (!$("viewer").contains(document.activeElement)) $("close").focus(); // it was on one of the buttons replaced
  show(null);
  resizing.disconnect();
  frames.forEach((shown) => resizing.observe(shown));
}

let shownHit;

// A hit of a search comes without its image's captions.
async function showCaptions(hit, listing, actions) {
  report($("captions-problem"));
  if (!listing.info.captions) return;
  try {
    const { captions = [] } = hit.captions ? hit : await image(imageOf(hit), listing.signal);
    if (hit === shownHit) $("own-captions").replaceChildren(...ownCaptions(captions));
  } catch (failure) {
    if (hit === shownHit && $("viewer").open) actions.fail($("captions-problem"), failure, () => showCaptions(hit, listing, actions));
  }
}

// `place` is the hit's in the listing, or -1 for a photo that is not among the results.
// `actions` has `step(place)`, `close()`, `findSimilar(id)` and `fail(place, failure, retry)`.
export function view(hit, place, listing, actions) {
  const { hits, hasMore, capped, info } = listing;
  const isLast = place === hits.length - 1 && !hasMore;
  const facts = [`${place + 1} of ${hits.length}${hasMore ? "+" : ""}`, `score ${hit.score?.toFixed(3)}`];
  if (hit.matched) facts.push(`by ${MATCHED[hit.matched]}`);
  if (isLast && capped) facts.push("a search goes no deeper");
  $("viewer-name").textContent = titleOf(hit, info) || nameOf(hit);
  $("viewer-facts").textContent = place < 0 ? "" : facts.join(" · ");
  const captions = [element("div", { id: "own-captions" }), element("div", { id: "captions-problem", className: "problem" })];
  $("details").replaceChildren(...details(hit, place), ...captions);
  shownHit = hit;
  showCaptions(hit, listing, actions);
  $("original").hidden = !info.has_originals;
  $("original").href = originalUrl(imageOf(hit));
  report($("viewer-problem"));

  for (const [id, step, atEnd] of [["previous", -1, place === 0], ["next", 1, isLast]]) {
    $(id).hidden = place < 0;
    $(id).ariaDisabled = String(atEnd); // `disabled` would drop the focus, and with it the arrow keys
    $(id).onclick = () => place < 0 || atEnd || actions.step(place + step);
  }
  $("viewer-similar").onclick = () => actions.findSimilar(imageOf(hit));
  $("close").onclick = $("viewer").oncancel = () => actions.close();
  if (!$("viewer").open) $("viewer").showModal();
  showStage(hit, listing);
}

$("viewer").onclick = ({ target }) => void (target === $("viewer") && $("close").click()); // the backdrop
addEventListener("keydown", ({ key, altKey, metaKey }) => {
  if (!$("viewer").open || altKey || metaKey) return; // those are the browser's back and forward
  if (key === "ArrowLeft") $("previous").click();
  if (key === "ArrowRight") $("next").click();
});

let touched = null;
$("stage").onpointerdown = (event) => {
  // A second finger zooms, and once zoomed in, one finger pans.
  touched = event.pointerType !== "mouse" && event.isPrimary && visualViewport.scale < 1.05 ? event : null;
};
$("stage").onpointerup = ({ pointerId, clientX, clientY }) => {
  if (pointerId !== touched?.pointerId) return;
  const [across, down] = [clientX - touched.clientX, clientY - touched.clientY];
  if (Math.abs(across) > Math.max(SWIPE, Math.abs(down))) $(across < 0 ? "next" : "previous").click();
};
visualViewport.onresize = () => $("stage").classList.toggle("zoomed", visualViewport.scale >= 1.05);
