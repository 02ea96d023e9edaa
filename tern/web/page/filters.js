// A control for each of the index's fields, and a chip for each condition in force. A condition is as the API's
// `where` takes it, so a link may hold one that no control could make.

import { asksSomething, currentSearch } from "./address.js";
import { $, afterClick, element } from "./dom.js";

const SPOKEN = { "=": ": ", "!=": " is not ", ">=": " ≥ ", "<=": " ≤ ", ">": " > ", "<": " < ", "|": " or " };
const FAULTS = { date: "Not in force: give a date that exists, with all four digits of its year.", number: "Not in force: give a number." };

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
  const fault = () => element("small", { className: "fault", role: "status" });
  const group = (field) => element("div", {}, element("small", {}, field.name), element("div", {}, ...controlsOf(field)), fault());
  $("fields").replaceChildren(...fields.map(group));
}

// A box whose content is no date or number sets no condition, and says so.
function showFaults() {
  for (const group of $("fields").children) {
    const boxes = [...group.querySelectorAll("input")];
    for (const box of boxes) box.ariaInvalid = String(!box.validity.valid);
    const faulty = boxes.find((box) => !box.validity.valid);
    group.querySelector(".fault").textContent = faulty ? FAULTS[faulty.type] : "";
  }
}

const contentOf = (control) => (control.validity.valid ? control.value : null);

function showControl(control, where, change) {
  const isOwn = (condition) => condition.startsWith(control.stem);
  const given = where.find(isOwn)?.slice(control.stem.length) ?? "";
  const value = escaped(unescaped(given)) === given ? unescaped(given) : "";
  // While its condition stays the same, the control keeps what is being typed in it.
  if (value !== control.inForce) {
    control.value = control.inForce = value;
    control.lastContent = contentOf(control);
  }

  function apply() {
    const content = contentOf(control);
    afterClick(showFaults);
    if (content === control.lastContent) return;
    control.lastContent = content;
    const conditions = currentSearch().where;
    if (!content && !conditions.some(isOwn)) return;
    control.inForce = content ?? "";
    const others = conditions.filter((condition) => !isOwn(condition));
    change(content ? [...others, control.stem + escaped(content)] : others);
  }
  // Browsers send no `change` between an empty box and one with a faulty content.
  control.onchange = control.onblur = apply;
  control.onkeyup = ({ key }) => void ((control.type === "date" || key === "Enter") && apply());
}

// `change` gets the new conditions.
export function showFilters(fields, search, change) {
  const { where } = search;
  build(fields);
  $("filtering").hidden = !fields.length && !where.length;
  $("filters").hidden = !fields.length;
  for (const control of $("fields").querySelectorAll("input, select")) showControl(control, where, change);
  showFaults();
  const chip = (condition) =>
    element(
      "button",
      {
        type: "button",
        ariaLabel: `Remove the filter ${spoken(condition)}`,
        onclick() {
          $("filters").querySelector("summary").focus();
          change(currentSearch().where.filter((other) => other !== condition));
        },
      },
      spoken(condition),
    );
  $("conditions").replaceChildren(...where.map(chip));
  $("needs-query").textContent = where.length && !asksSomething(search) ? "A filter needs a search to narrow. Say what to look for." : "";
}
