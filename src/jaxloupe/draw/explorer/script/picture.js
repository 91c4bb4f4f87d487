// The picture of the current view, and the marks on it.

const canvas = byId("canvas");
const SHAPES = ":scope > :is(path, polygon, ellipse)";
// `drawn` has the SVG group of each box in the picture.
let svg, drawn, edges, size;

function drawPicture() {
  const { view } = state;
  canvas.innerHTML = data.pictures[view.picture];
  svg = canvas.querySelector("svg");
  svg.firstElementChild.id = "scene";
  size = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
  [drawn, edges] = [new Map(), []];
  for (const label of svg.querySelectorAll("title")) {
    const group = label.parentNode;
    // The title is `n3`, `cluster_1` or `n3->n5`.
    const [first, second] = (label.textContent.match(/\d+/g) ?? []).map(Number);
    const box = group.matches(".node") ? view.nodes[first] : group.matches(".cluster") && view.frames[first];
    if (group.matches(".edge")) edges.push({ group, ends: [view.nodes[first], view.nodes[second]] });
    if (box) drawn.set(box, Object.assign(group, { box }));
    if (box?.view && box.view !== view) group.classList.add("enterable");
    label.remove();
  }
}

const isViewNarrowed = () => state.view.inner.some((box) => cellsOf(box).some((cell) => !isShown(cell)));

/** Fades the edges and neighbours that only other instances have. */
function fadeOthers() {
  const isNarrowed = isViewNarrowed();
  const touched = new Map(state.view.nodes.map((box) => [box, new Set()]));
  for (const box of isNarrowed ? state.view.inner : []) {
    for (const cell of shownCells(box)) {
      for (const other of [...usesOf(cell), ...users[cell]]) touched.get(box).add(holders().get(other));
    }
  }
  for (const { group, ends: [a, b] } of edges) {
    group.classList.toggle("absent", isNarrowed && !touched.get(a)?.has(b) && !touched.get(b)?.has(a));
  }
  for (const box of state.view.nodes) {
    const isThere = state.view.inner.includes(box) ? shownCells(box).length : [...touched.values()].some((others) => others.has(box));
    drawn.get(box)?.classList.toggle("absent", isNarrowed && !isThere);
  }
}

function highlight(box) {
  const isNode = state.view.nodes.includes(box);
  for (const role of Object.keys(nextTo)) {
    const others = new Set(isNode ? linksOf(box, role).map((link) => link.holder) : []);
    others.delete(box);
    for (const [other, group] of drawn) group.classList.toggle(role, others.has(other));
    for (const { group, ends } of edges) group.classList.toggle(role, ends.includes(box) && ends.some((end) => others.has(end)));
  }
}

function markSelected() {
  for (const [box, group] of drawn) group.classList.toggle("selected", box === state.box);
  highlight(state.box);
}
