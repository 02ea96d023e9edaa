// What the viewer says about a photo: its file, its fields, its captions, and why it ranks where it does.

import { element } from "./dom.js";
import { imageOf } from "./listing.js";
import { differences, foundObjects, movement } from "./reasons.js";
import { phrasesOf } from "./regions.js";

const text = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

function section(title, rows) {
  const given = rows.filter(([, value]) => value !== undefined && value !== null);
  const cells = given.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, text(value))]);
  return given.length ? [element("h3", {}, title), element("dl", {}, ...cells)] : [];
}

export const nameOf = (hit) => hit.file?.split("/").at(-1) ?? imageOf(hit);

function fileRows(hit) {
  return [
    ["Name", hit.file && nameOf(hit)],
    ["Folder", hit.file && (hit.file.split("/").slice(0, -1).join("/") || "the top one")],
    ["Id", imageOf(hit) === hit.file ? null : imageOf(hit)],
    ["Caption", hit.caption],
  ];
}

function rerankingRows(hit, place) {
  const graph = hit.reasons;
  const hasObjects = graph.query_objects.length > 0;
  const hasStatements = hasObjects || graph.relations?.length > 0;
  const isScored = hasObjects || graph.global !== undefined;
  const phraseRow = ({ phrase, box, margin }) => [`“${phrase}”`, `margin ${margin.toFixed(3)}${box ? "" : ", no clear place"}`];
  const terms = Object.entries({ objects: graph.local, scene: graph.global, layout: graph.edge });
  const parts = terms.filter(([, value]) => value !== undefined).map(([name, value]) => `${name}\u00a0${value.toFixed(2)}`);
  return [
    ["Rank", `${place + 1}, ${movement(graph, place)}`],
    ["Found", hasObjects ? foundObjects(graph).join(", ") || "none" : null],
    ["Differences", hasStatements ? differences(graph).join(" · ") || "none" : null],
    ["Model's score", graph.model_score.toFixed(3)],
    ...phrasesOf(hit).map(phraseRow),
    ["Graph's score", isScored ? `${graph.score.toFixed(2)} (${parts.join(", ")})` : null],
  ];
}

// A text's phrases are shown in the graph's place.
export const showsGraph = (hit) => Boolean(hit.reasons) && !phrasesOf(hit).length && (hit.reasons.objects.length > 0 || hit.reasons.global !== undefined);

function legend(graph) {
  const entry = (kind, words) => element("li", {}, element("i", { className: kind }), words);
  const matched = graph.global === undefined ? "An object that the text names" : "A matched pair has one colour and name";
  const entries = [entry("matched", matched), entry("unmatched", "An object without a match"), entry("edge", "Lines show the layout")];
  return element("ul", { className: "legend", ariaLabel: "Legend" }, ...entries);
}

export function ownCaptions(captions) {
  const items = captions.map((caption) => element("li", {}, caption));
  return items.length ? [element("h3", {}, "Captions"), element("ul", { className: "own-captions" }, ...items)] : [];
}

export const details = (hit, place) => [
  ...(hit.reasons ? section("Reranking", rerankingRows(hit, place)) : []),
  ...(showsGraph(hit) ? [legend(hit.reasons)] : []),
  ...section("File", fileRows(hit)),
  ...section("Fields", Object.entries(hit.fields ?? {})),
];
