// Charts with axes. They are plain boxes placed in percent, so they fit any width and their labels keep their size.

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 }).format;

// A tick is [share of the height, label].
function chart({ unit, summary, ticks, marks, xLabels }) {
  const lines = ticks.map(([share, label]) => placed(h("div.tick", h("span", label)), { bottom: share }));
  const plot = h("div.plot", ...lines, h("div.marks", ...marks));
  plot.role = "img";
  plot.ariaLabel = summary;
  const xAxis = h("div.x-axis", ...xLabels.map((label) => h("span", label)));
  return h("figure.chart", h("figcaption", unit), plot, xAxis);
}

// The least of 1, 2 or 5 times a power of ten that is at least this much.
function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= number);
}

// A column is { title, parts }, and a part is [kind, amount].
function columnChart(columns, labels) {
  const most = Math.max(4, ...columns.map(({ parts }) => sum(parts.map(([, amount]) => amount))));
  const step = roundUp(most / 4);
  const numSteps = Math.ceil(most / step);
  const ticks = Array.from({ length: numSteps + 1 }, (_, index) => [index / numSteps, compact(index * step)]);
  const slice = ([kind, amount]) => amount && placed(h(`div.${kind}`), { height: amount / (step * numSteps) });
  const marks = columns.map(({ title, parts }) => titled(h("div.column", ...parts.map(slice)), title));
  return chart({ ...labels, ticks, marks });
}

// A point is { kind, seconds }. The scale is logarithmic, since a hit can be a hundred times faster than a miss.
function timeChart(points, labels) {
  const exponents = points.map(({ seconds }) => Math.log10(Math.max(seconds, 0.001)));
  const lowest = Math.floor(Math.min(...exponents));
  const decades = Math.max(Math.ceil(Math.max(...exponents)) - lowest, 1);
  const label = (exponent) => (exponent < 0 ? `${10 ** (exponent + 3)} ms` : `${count(10 ** exponent)} s`);
  const ticks = Array.from({ length: decades + 1 }, (_, index) => [index / decades, label(lowest + index)]);
  const marks = points.map(({ kind, seconds }, index) => {
    const position = { left: (index + 0.5) / points.length, bottom: (exponents[index] - lowest) / decades };
    return titled(placed(h(`div.point.${kind}`), position), duration(seconds));
  });
  return chart({ ...labels, ticks, marks });
}
