// What a box uses and what uses it, from the cells' own dependencies and not from the folded picture's edges.

const nextTo = { producer: usesOf, consumer: (cell) => users[cell] };

/** Returns the node of the current view that holds each cell. */
function holders() {
  const { view } = state;
  view.holders ??= new Map(view.nodes.toReversed().flatMap((box) => cellsOf(box).map((cell) => [cell, box])));
  return view.holders;
}

/**
 * Returns the links to a box's producers or consumers, or to those of one of its cells. A link has a `box`, the `cells`
 * in it that are linked, the node that is their `holder`, and whether it `isHere`: in this view and these instances.
 */
function linksOf(box, role, cell = null) {
  const start = cell === null ? shownCells(box) : [cell];
  const inside = new Set(start);
  const others = [...new Set(start.flatMap(nextTo[role]))].filter((other) => !inside.has(other)).sort((a, b) => a - b);
  const links = [];
  for (const [holder, inHolder] of grouped(others, (other) => holders().get(other) ?? boxOf(other))) {
    const isInner = state.view.inner.includes(holder);
    for (const [isHere, cells] of grouped(inHolder, (other) => isInner && isShown(other))) {
      // From one operation the way leads to the next operation, and not to the box around that.
      const isFine = !isInner && (holder.isMadeUp || !box.children.length);
      const parts = isFine ? grouped(cells, boxOf) : [[holder, cells]];
      for (const [part, linked] of parts) links.push({ box: part, cells: linked, isHere, holder });
    }
  }
  // The main flow first: operations before arrays, the same pass before the other, the nearest before the rest.
  const rank = (link) => {
    const isArrays = !operationsIn(cellsOf(link.box).slice(-1));
    return (isArrays ? 4 : 0) + (link.box.backward === box.backward ? 0 : 2) + (link.isHere ? 0 : 1);
  };
  return (role === "producer" ? links.reverse() : links).sort((a, b) => rank(a) - rank(b));
}

/** Returns the box that is most nearly these cells. Of a layer's two passes it is the forward one. */
function boxAround(cells, chosen) {
  const forward = cells.filter((cell) => !factsOf(cell).backward);
  const counts = new Map();
  for (const [leaf, inLeaf] of grouped(forward.length ? forward : cells, boxOf)) {
    for (const box of chainOf(leaf)) counts.set(box, (counts.get(box) ?? 0) + inLeaf.length);
  }
  let [best, bestScore] = [boxes[0], 0];
  for (const [box, count] of counts) {
    if (count < bestScore || (!box.home && box.children.length)) continue;
    // A box scores by how many of the cells it has, times the share of it that they are.
    const score = count ** 2 / shownCells(box, chosen).length;
    if (score > bestScore || (score === bestScore && box.isNamed && cells.length > 1)) [best, bestScore] = [box, score];
  }
  return best;
}
