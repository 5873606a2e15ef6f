const FRAME = { width: 400, height: 210, left: 56, right: 10, top: 8, bottom: 24 };

// Round values that enclose the range.
function ticks(low, high, smallestGap = 0) {
  const span = high - low || Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 5));
  const roundGap = power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= 5.001);
  const gap = Math.max(roundGap, smallestGap);
  const first = Math.floor(low / gap);
  const count = Math.max(Math.ceil(high / gap) - first, 1) + 1;
  return Array.from({ length: count }, (_, index) => (first + index) * gap);
}

function axis(values, from, to, smallestGap) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const marks = ticks(low, high, smallestGap);
  const slope = (to - from) / (marks.at(-1) - marks[0]);
  return { marks, place: (value) => from + (value - marks[0]) * slope };
}

function smoothed(points, keep) {
  let sum = 0;
  let weight = 0;
  return points.map(([step, value]) => {
    sum = keep * sum + value;
    weight = keep * weight + 1;
    return [step, sum / weight];
  });
}

function drawGrid(svg, x, y) {
  for (const mark of y.marks) {
    const height = y.place(mark);
    const ends = { x1: FRAME.left, x2: FRAME.width - FRAME.right, y1: height, y2: height };
    svg.append(make("line", { class: "grid", ...ends }));
    svg.append(make("text", { x: FRAME.left - 6, y: height + 4, "text-anchor": "end" }, brief(mark)));
  }
  for (const mark of x.marks) {
    const place = { x: x.place(mark), y: FRAME.height - 6, "text-anchor": "middle" };
    svg.append(make("text", place, brief(mark)));
  }
}

function drawLine(svg, line, x, y) {
  const places = line.points.map(([step, value]) => [x.place(step), y.place(value)]);
  svg.append(make("polyline", { points: places.join(" "), stroke: line.colour }));
  for (const [cx, cy] of places.length <= 12 ? places : []) {
    svg.append(make("circle", { cx, cy, r: 2.5, fill: line.colour }));
  }
}

// The legend shows each line's value at the pointer, or else its last.
function legendEntries(lines, distanceTo) {
  return lines.map((line) => {
    const [step, value] = line.points.reduce((a, b) => (distanceTo(b[0]) < distanceTo(a[0]) ? b : a));
    return make("span", {}, swatch(line.colour), `${line.label} ${brief(value)} at ${step}`);
  });
}

// Each line has a label, a colour and points of a step and a value.
function plot(title, note, lines) {
  const points = lines.flatMap((line) => line.points);
  const x = axis(points.map((point) => point[0]), FRAME.left, FRAME.width - FRAME.right, 1);
  const y = axis(points.map((point) => point[1]), FRAME.height - FRAME.bottom, FRAME.top, 0);
  const svg = make("svg", { viewBox: `0 0 ${FRAME.width} ${FRAME.height}`, role: "img", "aria-label": title });
  drawGrid(svg, x, y);
  lines.forEach((line) => drawLine(svg, line, x, y));

  const cursor = make("line", { class: "cursor", y1: FRAME.top, y2: FRAME.height - FRAME.bottom });
  const legend = make("div", { class: "legend" });
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    const place = ((event.clientX - box.left) * FRAME.width) / box.width;
    cursor.setAttribute("x1", place);
    cursor.setAttribute("x2", place);
    svg.append(cursor);
    legend.replaceChildren(...legendEntries(lines, (step) => Math.abs(x.place(step) - place)));
  };
  svg.onpointerleave = () => {
    cursor.remove();
    legend.replaceChildren(...legendEntries(lines, (step) => -step));
  };
  svg.onpointerleave();
  const caption = make("figcaption", {}, title, " ", make("span", { class: "note" }, note));
  return make("figure", {}, caption, svg, legend);
}
