// Draws a workflow: its states in a column, skips on the right, and ways back on the left.

import { svg } from "./dom.js";

const PITCH = 76; // from one state to the next
const HEIGHT = 36;
const LETTER = 7.3; // the width of one, in the diagram's font
const GAP = 22;

const widthOf = (text) => text.length * LETTER;

/** Each state comes after those that lead to it, as far as cycles allow. */
function inOrder({ initial, states, arrows }) {
  const order = [];
  const seen = new Set();
  const visit = (state) => {
    if (seen.has(state)) return;
    seen.add(state);
    for (const [from, to] of [...arrows].reverse()) if (from === state) visit(to);
    order.unshift(state);
  };
  visit(initial);
  return [...order, ...states.filter((state) => !seen.has(state))];
}

function edgesOf(arrows, order) {
  const edges = new Map();
  for (const [source, target, label] of arrows) {
    const [from, to] = [order.indexOf(source), order.indexOf(target)];
    const same = edges.get(`${from} ${to}`);
    edges.set(`${from} ${to}`, { from, to, label: same ? `${same.label}, ${label}` : label });
  }
  return [...edges.values()];
}

/** Gives each edge its distance from the column, beyond those that it passes. Returns the width. */
function placeInLanes(edges, start) {
  const span = (edge) => [Math.min(edge.from, edge.to), Math.max(edge.from, edge.to)];
  const outerSide = (edge) => edge.lane + widthOf(edge.label) + GAP;
  edges.sort((a, b) => Math.abs(a.from - a.to) - Math.abs(b.from - b.to));
  edges.forEach((edge, at) => {
    const [top, bottom] = span(edge);
    const passed = edges.slice(0, at).filter((other) => span(other)[0] <= bottom && top <= span(other)[1]);
    edge.lane = Math.max(start, ...passed.map(outerSide));
  });
  return Math.max(start, ...edges.map(outerSide));
}

export function diagram(outline, counts, current) {
  const order = inOrder(outline);
  const edges = edgesOf(outline.arrows, order);
  const half = Math.max(...order.map(widthOf)) / 2 + 2 * GAP;
  const straight = edges.filter((edge) => edge.to === edge.from + 1);
  const beyondLabels = Math.max(half, ...straight.map((edge) => widthOf(edge.label) + 8)) + GAP;
  const right = placeInLanes(edges.filter((edge) => edge.to > edge.from + 1), beyondLabels);
  const left = placeInLanes(edges.filter((edge) => edge.to <= edge.from), half + GAP);
  const [width, height] = [left + right, (order.length - 1) * PITCH + HEIGHT + 28];
  const words = outline.arrows.map(([from, to, label]) => `${from} to ${to} by ${label}`).join("; ");
  return svg("svg",
    { class: "diagram", role: "img", "aria-label": words, width, viewBox: `${-left} ${-HEIGHT / 2 - 24} ${width} ${height}` },
    svg("circle", { class: "head", cy: -HEIGHT / 2 - 19, r: 4 }),
    arrow(`M0 ${-HEIGHT / 2 - 19}`, 0, -HEIGHT / 2, 90),
    edges.map((edge) => drawEdge(edge, half)),
    order.map((state, at) => svg("g",
      { class: state === current ? "state current" : "state", transform: `translate(0 ${at * PITCH})` },
      svg("rect", { x: -half, y: -HEIGHT / 2, width: 2 * half, height: HEIGHT, rx: 8 }),
      svg("text", { "text-anchor": "middle" }, state),
      counts.has(state) && svg("text", { class: "tally", x: half - 9, "text-anchor": "end" }, counts.get(state)))));
}

function arrow(way, x, y, angle) {
  return [
    svg("path", { class: "way", d: `${way} L${x} ${y}` }),
    svg("path", { class: "head", d: "M0 0 L-8 -4 V4z", transform: `translate(${x} ${y}) rotate(${angle})` }),
  ];
}

function drawEdge({ from, to, label, lane }, half) {
  const [start, end] = [from * PITCH, to * PITCH];
  if (to === from + 1) {
    return [arrow(`M0 ${start + HEIGHT / 2}`, 0, end - HEIGHT / 2, 90), svg("text", { x: 8, y: start + PITCH / 2 }, label)];
  }
  const side = to > from ? 1 : -1;
  const way = `M${side * half} ${start + side * 9} H${side * lane} V${end - side * 9}`;
  const place = { x: side * (lane + 8), y: start + (Math.sign(to - from) * PITCH) / 2, "text-anchor": side > 0 ? "start" : "end" };
  return [arrow(way, side * half, end - side * 9, side > 0 ? 180 : 0), svg("text", place, label)];
}
