// The grid of thumbnails, or the list of captions.

import { $, element } from "./dom.js";
import { colouredWords, drawRegions, framedPhoto, wordButtons } from "./regions.js";
import { view } from "./viewer.js";

export const THUMBNAIL_SIDE = 512;

export function showImages(hits, options) {
  const frames = hits.map((hit) => framedPhoto(hit.id, THUMBNAIL_SIDE, options.hasPhotos));
  const tiles = hits.map((hit, place) =>
    element(
      "li",
      {},
      element("button", { className: "tile", title: hit.id, onclick: () => view(hits, place, options) }, frames[place]),
      element("button", { className: "similar", onclick: () => options.findSimilar(hit.id) }, "More like this"),
    ),
  );
  const words = hits.map(colouredWords);
  const showWord = (chosen) =>
    frames.forEach((frame, place) => {
      frame.classList.toggle("spotlit", chosen !== null);
      drawRegions(frame, chosen === null ? [] : [{ ...words[place][chosen], colour: "" }]);
    });
  fill("grid", tiles, wordButtons(words[0] ?? [], showWord));
}

export function showCaptions(hits) {
  const row = ({ id, caption, score }) =>
    element("li", {}, element("span", {}, caption), element("small", {}, `${id} · score ${score.toFixed(3)}`));
  fill("captions", hits.map(row));
}

export const clearResults = () => fill("", []);

function fill(layout, items, buttons = []) {
  $("results").className = layout;
  $("results").replaceChildren(...items);
  $("words").replaceChildren(...buttons);
  $("matching").hidden = !buttons.length;
}
