// A control for each of the index's fields, and a chip for each condition in force. A condition is as the API's
// `where` takes it, so a link may hold one that no control could make.

import { $, element } from "./dom.js";

const SPOKEN = { "=": ": ", "!=": " is not ", ">=": " ≥ ", "<=": " ≤ ", ">": " > ", "<": " < ", "|": " or " };

const escaped = (text) => String(text).replace(/[\\=!<>|]|^\s|\s$/g, "\\$&");
const unescaped = (text) => text.replace(/\\(.)/gs, "$1");
const spoken = (condition) => condition.replace(/\\(.)|[!<>]=|[=<>|]/gs, (sign, plain) => plain ?? SPOKEN[sign]);

// Each control sets the condition that starts with its `stem`.
function controlsOf({ name, kind, values, low, high }) {
  const control = (sign, tag, properties, ...options) =>
    element(tag, { stem: escaped(name) + sign, ariaLabel: name, ...properties }, ...options);
  if (kind === "number" || kind === "date") {
    // A date changes with each digit of its year, and `min` keeps those from counting.
    const bounds = kind === "date" ? { min: "1000-01-01", max: "9999-12-31" } : { step: "any" };
    const end = (sign, word, hint) => control(sign, "input", { type: kind, ariaLabel: `${name} ${word}`, placeholder: hint ?? "", ...bounds });
    return [end(">=", "from", low), "to", end("<=", "to", high)];
  }
  const choices = kind === "boolean" ? [true, false] : values;
  if (!choices) return [control("=", "input", { placeholder: "exactly", autocomplete: "off", autocapitalize: "off" })];
  return [control("=", "select", {}, new Option("any", ""), ...choices.map((value) => new Option(value, value)))];
}

let built;
function build(fields) {
  if (built === JSON.stringify(fields)) return; // so that a control keeps the focus while it is used
  if (!built) $("filters").open = fields.length <= 6 && matchMedia("(min-width: 641px)").matches;
  built = JSON.stringify(fields);
  const group = (field) => element("div", {}, element("small", {}, field.name), element("div", {}, ...controlsOf(field)));
  $("fields").replaceChildren(...fields.map(group));
}

// `change` gets the new conditions.
export function showFilters(fields, where, change) {
  build(fields);
  $("filtering").hidden = !fields.length && !where.length;
  $("filters").hidden = !fields.length;
  for (const control of $("fields").querySelectorAll("input, select")) {
    const isOwn = (condition) => condition.startsWith(control.stem);
    const given = where.find(isOwn)?.slice(control.stem.length) ?? "";
    const value = escaped(unescaped(given)) === given ? unescaped(given) : "";
    if (control.value !== value) control.value = value;
    control.onchange = () => {
      if (!control.validity.valid) return;
      const others = where.filter((condition) => !isOwn(condition));
      change(control.value ? [...others, control.stem + escaped(control.value)] : others);
    };
  }
  const chip = (condition) =>
    element(
      "button",
      {
        type: "button",
        ariaLabel: `Remove the filter ${spoken(condition)}`,
        onclick() {
          $("filters").querySelector("summary").focus();
          change(where.filter((other) => other !== condition));
        },
      },
      spoken(condition),
    );
  $("conditions").replaceChildren(...where.map(chip));
}
