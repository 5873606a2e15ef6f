"use strict";

const COLOURS = ["#2f6fde", "#e0701a", "#1f9d62", "#c23c9b", "#7a5cd6", "#b59410", "#17a2b8", "#d1433a"];
const SVG_TAGS = ["svg", "line", "polyline", "circle", "text"];

const colour = (index) => COLOURS[index % COLOURS.length];

// Strings among the children become text nodes, so nothing from a run is ever read as HTML.
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const swatch = (fill) => make("span", { class: "swatch", style: `background: ${fill}` });

function brief(number) {
  if (typeof number !== "number") {
    return "none";
  }
  const isPlain = number === 0 || (Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6);
  return isPlain ? String(Number(number.toPrecision(4))) : number.toExponential(1);
}

function button(label, action) {
  const element = make("button", { type: "button" }, label);
  element.onclick = action;
  return element;
}

// What was chosen stays so, if it is still among them.
function fillChoices(select, labels) {
  const chosen = select.value;
  if (labels.join("\n") !== [...select.options].map((option) => option.value).join("\n")) {
    select.replaceChildren(...labels.map((label) => make("option", { value: label }, label)));
    select.selectedIndex = Math.max(labels.indexOf(chosen), 0);
  }
}
