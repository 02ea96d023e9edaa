// The grid of thumbnails, or the list of captions.

import { linkTo } from "./address.js";
import { $, counted, element } from "./dom.js";
import { retrySoon } from "./failed_photos.js";
import { imageOf, titleOf } from "./listing.js";
import { MATCHED, differences, movement, rerankingNote } from "./reasons.js";
import { THUMBNAIL_SIDE, colouredWords, drawRegions, framedPhoto, phrasesOf, wordButtons } from "./regions.js";

let chosenWord = null;

export function clearResults() {
  chosenWord = null;
  for (const id of ["results", "words", "reranked", "status"]) $(id).replaceChildren();
  $("matching").hidden = $("more").hidden = true;
}

// Adds the hits that are not yet shown. `actions` has `open(place)` and `findSimilar(id)`.
export function showResults(listing, actions) {
  const { hits, search, info } = listing;
  const shown = $("results").children.length;
  const item = search.captions ? captionRow : tile;
  $("results").className = search.captions ? "captions" : "grid";
  $("results").append(...hits.slice(shown).map((hit, place) => item(hit, shown + place, listing, actions)));
  $("reranked").textContent = hits[0]?.reasons ? rerankingNote(hits[0].reasons, search, info) : "";
  $("status").textContent = summary(listing);
  $("more").hidden = !listing.hasMore;
  retrySoon();

  const byPhrases = hits.length > 0 && phrasesOf(hits[0]).length > 0;
  $("matching-label").textContent = `See where a ${byPhrases ? "phrase" : "word"} matched`;
  const showWord = (chosen) => {
    chosenWord = chosen;
    $("results").querySelectorAll(".tile .frame").forEach((frame, place) => {
      frame.classList.toggle("spotlit", chosen !== null);
      // Below the reranked hits there are no phrases, and a word is not to stand in for one.
      const match = chosen !== null && byPhrases === phrasesOf(hits[place]).length > 0 && colouredWords(hits[place])[chosen];
      drawRegions(frame, match ? [{ ...match, colour: "" }] : []);
    });
  };
  if (!shown && hits.length) $("words").replaceChildren(...wordButtons(colouredWords(hits[0]), showWord));
  if (chosenWord !== null) showWord(chosenWord);
  $("matching").hidden = !$("words").children.length;
}

export const resultLink = (place) => $("results").children[place]?.querySelector("a");

function summary({ hits, search, info, capped }) {
  const filtered = search.where.length > 0;
  if (!hits.length) return filtered ? "Nothing passes these filters." : "Nothing was found.";
  const searched = search.captions ? counted(info.captions, "caption") : counted(info.images, "image");
  const best = `The best ${hits.length.toLocaleString("en")} ${filtered ? "within the filters, " : ""}of ${searched}`;
  return capped ? `${best}. A search goes no deeper than this: to see others, make it more exact.` : best;
}

function opener(hit, place, actions, properties, ...children) {
  const link = element("a", { href: linkTo({ open: imageOf(hit) }), ...properties }, ...children);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for a new tab
    event.preventDefault();
    actions.open(place);
  };
  return link;
}

function tile(hit, place, { info, isReranked }, actions) {
  const frame = framedPhoto(hit.id, THUMBNAIL_SIDE, info.has_photos);
  const similar = element("button", { className: "similar", onclick: () => actions.findSimilar(hit.id) }, "More like this");
  const photo = element("div", {}, opener(hit, place, actions, { className: "tile", title: hit.id }, frame), similar);
  const title = titleOf(hit, info);
  const name = title && element("span", { className: "name", title }, title);
  const matched = hit.matched && element("small", { className: "reason" }, `by ${MATCHED[hit.matched]}`);
  return element("li", {}, photo, name, matched, isReranked && reason(hit.reasons, place));
}

function reason(graph, place) {
  if (!graph) return element("small", { className: "reason" }, "too far down to be reranked");
  const phrases = differences(graph);
  if (!phrases.length && graph.query_objects.length) phrases.push("all found");
  return element("small", { className: "reason" }, [movement(graph, place), ...phrases].join(" · "));
}

function captionRow(hit, place, { info }, actions) {
  const image = imageOf(hit);
  const photo = info.has_photos && element("span", { className: "tile", ariaHidden: "true" }, framedPhoto(image, THUMBNAIL_SIDE, true));
  const text = element("span", {}, element("span", {}, hit.caption), element("small", {}, `${image} · score ${hit.score.toFixed(3)}`));
  return element("li", {}, opener(hit, place, actions, {}, photo, text));
}
