// An Attribute-Graph drawn on its photo: a box and a node for each object, and the edges between them.

import { element } from "./dom.js";
import { COLOURS, drawRegions } from "./regions.js";

const UNMATCHED = "#c9ced3";

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// `side` is "query_object" or "object". A matched object has the colour and name of the query's. Where the query has
// several of a class, letters tell them apart: a number would read as a count.
export function colouredObjects(graph, side) {
  const matched = [...new Set(graph.matches.map((match) => match.query_object))];
  return graph[`${side}s`].map((object, place) => {
    const asked = graph.matches.find((match) => match[side] === place)?.query_object;
    const order = matched.indexOf(asked);
    const alike = matched.filter((other) => graph.query_objects[other].class === object.class);
    const word = order >= 0 && alike.length > 1 ? `${object.class} ${String.fromCharCode(65 + alike.indexOf(asked))}` : object.class;
    return { ...object, word, order, colour: order < 0 ? UNMATCHED : COLOURS[order % COLOURS.length] };
  });
}

// Shows all objects, or only the match numbered `chosen`.
export function drawGraph(frame, objects, chosen) {
  const shown = objects.filter(({ order }) => chosen === null || order === chosen);
  drawRegions(frame, shown);
  const nodes = shown.map(({ box: [x1, y1, x2, y2], ...rest }) => ({ x: `${50 * (x1 + x2)}%`, y: `${50 * (y1 + y2)}%`, ...rest }));
  const drawing = svgElement("svg", { class: "graph", "aria-hidden": true });
  nodes.forEach((one, place) => {
    for (const other of nodes.slice(0, place)) {
      const kind = one.order < 0 || other.order < 0 ? "unmatched" : "matched";
      drawing.append(svgElement("line", { x1: one.x, y1: one.y, x2: other.x, y2: other.y, class: kind }));
    }
  });
  drawing.append(...nodes.map(({ x, y, colour }) => svgElement("circle", { cx: x, cy: y, r: 6, fill: colour })));
  frame.querySelector(".graph")?.remove();
  frame.append(drawing);
}

export const pane = (frame, caption) =>
  element("div", { className: "pane" }, element("small", {}, caption), element("div", {}, frame));
