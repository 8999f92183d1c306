// Numbers as words, and the small pieces that all panels are made of.

const $ = (selector) => document.querySelector(selector);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const SPAN_NAMES = { "5m": "5 minutes", "1h": "hour", "24h": "24 hours" };

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 0.9995) return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return `${seconds.toFixed(2)} s`;
}

function roughly(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function bytes(number) {
  if (number >= 2 ** 30) return `${(number / 2 ** 30).toFixed(1)} GiB`;
  return number >= 2 ** 20 ? `${(number / 2 ** 20).toFixed(0)} MiB` : `${(number / 2 ** 10).toFixed(0)} KiB`;
}

// The only way in which data enters the page: strings become text nodes. Children that are false or null are left out.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

function titled(element, title) {
  element.title = title;
  return element;
}

// `shares` maps properties of the style to numbers from 0 to 1.
function placed(element, shares) {
  for (const [property, share] of Object.entries(shares)) element.style[property] = `${100 * share}%`;
  return element;
}

// Leaves alone what has not changed, so that a tooltip or a selection there stays.
function fill(element, children) {
  const fresh = h("div", ...children).childNodes;
  const isSame = fresh.length === element.childNodes.length
    && [...fresh].every((node, index) => node.isEqualNode(element.childNodes[index]));
  if (!isSame) element.replaceChildren(...fresh);
}

const headline = (figure, caption) => h("p.headline", h("span.figure", figure), h("span.faint", caption));

// A part is [kind, amount].
function bar(parts, whole) {
  return h("div.bar", ...parts.map(([kind, amount]) => placed(h(`div.${kind}`), { width: amount / (whole || 1) })));
}

// A row is [kind, label, value, share].
function legend(rows) {
  const items = rows.map(([kind, label, value, share]) =>
    h("li", h(`span.swatch.${kind}`), h("span.label", label), h("span.value", value), share && h("span.share", share)));
  return h("ul.legend", ...items);
}

// A column is [heading, class, what it shows of an item]. One that is false is left out.
function table(columns, items, classOf = () => "") {
  const shown = columns.filter(Boolean);
  const cell = ([heading, kind, show], item) => {
    const element = h(`td.${kind}`, show(item));
    element.dataset.label = heading;
    return element;
  };
  const heads = shown.map(([heading, kind]) => h(kind === "number" ? "th.number" : "th", heading));
  const rows = items.map((item) => h(`tr${classOf(item)}`, ...shown.map((column) => cell(column, item))));
  return h("table", h("thead", h("tr", ...heads)), h("tbody", ...rows));
}

// Does the viewer need to be told whose each thing is?
const seesTenants = (data) => data.tenant === null && data.needs_key;
