// One result at a time, large: with every word's region, or with its graph beside the query's.

import { $ } from "./dom.js";
import { colouredObjects, drawGraph, graphFacts, pane } from "./graphs.js";
import { colouredWords, drawRegions, framed, framedPhoto, separateLabels, wordButtons } from "./regions.js";

export const PHOTO_SIDE = 1600;
const resizing = new ResizeObserver((changes) => changes.forEach(({ target }) => separateLabels(target)));

// A scene has the `panes` of the stage, its `frames`, the `choices` of what to show alone, and `draw`.
function wordScene(hit, frame) {
  const words = colouredWords(hit);
  const draw = (chosen) => {
    frame.classList.toggle("spotlit", chosen !== null);
    drawRegions(frame, chosen === null ? words : [words[chosen]]);
  };
  const choices = words.map((word) => ({ ...word, title: `cosine ${word.cosine.toFixed(2)}` }));
  return { panes: [frame], frames: [frame], choices, draw };
}

function graphScene({ graph }, frame, example) {
  const [asked, found] = ["query_object", "object"].map((side) => colouredObjects(graph, side));
  const sides = example ? [[framed(example.source, example.name), asked], [frame, found]] : [[frame, found]];
  return {
    panes: example ? sides.map(([own], place) => pane(own, place ? "Result" : "Query")) : [frame],
    frames: sides.map(([own]) => own),
    choices: asked.filter(({ order }) => order >= 0),
    draw: (chosen) => sides.forEach(([own, objects]) => drawGraph(own, objects, chosen)),
  };
}

export function view(hits, place, options) {
  const hit = hits[place];
  const frame = framedPhoto(hit.id, PHOTO_SIDE, options.hasPhotos);
  const { panes, frames, choices, draw } = hit.graph ? graphScene(hit, frame, options.example) : wordScene(hit, frame);
  const show = (chosen) => (draw(chosen), frames.forEach(separateLabels));
  const buttons = wordButtons(choices, show);
  buttons.forEach((button, own) => {
    button.style.setProperty("--colour", choices[own].colour);
    button.title = choices[own].title ?? "";
  });

  if ($("viewer-words").contains(document.activeElement)) $("close").focus();
  $("viewer-name").textContent = hit.id;
  const facts = [`${place + 1} of ${hits.length}`, `score ${hit.score.toFixed(3)}`, hit.graph && graphFacts(hit.graph)];
  $("viewer-facts").textContent = facts.filter(Boolean).join(" · ");
  $("viewer-words").replaceChildren(...buttons);
  $("stage").replaceChildren(...panes);
  $("previous").onclick = () => view(hits, (place || hits.length) - 1, options);
  $("next").onclick = () => view(hits, (place + 1) % hits.length, options);
  $("viewer-similar").onclick = () => options.findSimilar(hit.id);
  if (!$("viewer").open) $("viewer").showModal();
  show(null);
  resizing.disconnect();
  frames.forEach((own) => resizing.observe(own));
}

export const closeViewer = () => $("viewer").close();

$("close").onclick = closeViewer;
$("viewer").onclick = ({ target }) => target === $("viewer") && closeViewer(); // the backdrop
$("viewer").onkeydown = ({ key, altKey, metaKey }) => {
  if (altKey || metaKey) return; // the browser's back and forward
  if (key === "ArrowLeft") $("previous").click();
  if (key === "ArrowRight") $("next").click();
};
