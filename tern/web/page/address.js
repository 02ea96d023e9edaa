// The URL holds the search (q, like or photo, captions, match, rerank, where), how many results are shown (k), and the
// photo that is open. The history's entry holds what a link should not: how far the page is scrolled.

import { queryString } from "./api.js";

export function currentSearch() {
  const given = new URLSearchParams(location.search);
  return {
    q: given.get("q")?.trim(),
    like: given.get("like"),
    photo: given.get("photo"),
    captions: given.get("captions") === "true" && (given.has("like") || given.has("photo")),
    match: ["photos", "words"].find((match) => match === given.get("match")),
    rerank: given.get("rerank") && (given.get("rerank") === "phrases" ? "phrases" : "graph"),
    where: given.getAll("where").filter(Boolean),
  };
}

export function currentView() {
  const given = new URLSearchParams(location.search);
  return { k: Math.max(parseInt(given.get("k")) || 0, 0), open: given.get("open") };
}

export const asksSomething = ({ q, like, photo }) => Boolean(q || like || photo);

export const linkTo = (changes) =>
  `?${queryString({ ...currentSearch(), ...currentView(), ...changes })}`.replace(/^\?$/, location.pathname);

export const amend = (changes, state = {}) => history.replaceState({ ...history.state, ...state }, "", linkTo(changes));

export function advance(changes, state) {
  const link = linkTo(changes);
  saveScroll();
  history[new URL(link, location).href === location.href ? "replaceState" : "pushState"](state, "", link);
}

let saving;
function saveScroll() {
  clearTimeout(saving);
  // While a search runs, or the key is asked for, the page does not show this entry's results.
  if (!document.body.matches(".busy, .locked")) history.replaceState({ ...history.state, scroll: scrollY }, "");
}

history.scrollRestoration = "manual"; // the browser would try before the results are there
addEventListener("scroll", () => {
  clearTimeout(saving);
  saving = setTimeout(saveScroll, 150); // browsers limit how often the history may change
});
