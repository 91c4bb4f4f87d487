// Graphviz wrote each label for all instances. These rewrite it for the chosen ones.

/** Returns the cells that a neighbour stands for: those that touch what is shown. */
function touchingCells(box) {
  const isInner = (other) => isShown(other) && state.view.inner.includes(holders().get(other));
  return cellsOf(box).filter((cell) => usesOf(cell).some(isInner) || users[cell].some(isInner));
}

/** Returns one name for several arrays: their paths, as far as these differ only in numbers. */
function arraysTitle(cells) {
  const first = factsOf(cells[0]).path;
  const last = factsOf(cells.at(-1)).path;
  const shared = [];
  for (const [depth, step] of first.entries()) {
    const other = last[depth] ?? "";
    if (sharedName(step, other) !== sharedName(other, step)) break;
    shared.push(sharedName(step, other));
  }
  return shared.join("") || first[0];
}

const weightsAt = grouped(data.weights, ([cell]) => cell);

/** Returns the count of the parameters that `cells` read, in place of the text `written` for the whole box. */
function parametersText(written, box, cells) {
  const text = (readers) => {
    const sizes = new Map(readers.flatMap((cell) => weightsAt.get(cell) ?? []).map(([, array, size]) => [array, size]));
    return `${inUnits.count([...sizes.values()].reduce((sum, size) => sum + size, 0))} parameters`;
  };
  // XLA moves work between layers, and then a box's cells do not tell its parameters.
  return text(cellsOf(box)) === written ? text(cells) : `${written} in all`;
}

/** Rewrites the labels of all drawn boxes. Each line keeps the text that Graphviz gave it in `written`. */
function relabel() {
  const isNarrowed = isViewNarrowed();
  for (const [box, group] of drawn) {
    const isNeighbour = state.view.nodes.indexOf(box) >= state.view.inside;
    const touching = isNeighbour && isNarrowed ? touchingCells(box) : [];
    const chosen = isNeighbour ? choiceFor(touching, new Set()) : state.chosen;
    const isArrays = touching.length && !operationsIn(cellsOf(box));
    const cells = isArrays ? touching : ownCells(box, chosen);
    const isPart = cells.length < cellsOf(box).length;
    for (const [number, line] of group.querySelectorAll(":scope > text").entries()) {
      const isTitle = number === 0;
      line.written ??= line.textContent;
      let text = line.written.replaceAll("\xa0", " ");
      if (isPart && isArrays) text = isTitle ? arraysTitle(cells) : text.replace(/^[\d,]+ arrays/, counted(cells.length, "array"));
      else if (isPart) {
        text = narrowed(text, box, chosen, isTitle)
          .replace(/[\d,]+ ops?$/, counted(operationsIn(cells), "op"))
          .replace(/^[\d,]+ arrays/, counted(cells.length, "array"))
          .replace(/^[\d.]+ \w? ?parameters?$/, (all) => parametersText(all, box, cells));
      }
      if (text !== line.textContent) rewrite(line, text, group);
    }
  }
}

/** Replaces a line's text. In a node it is centred, and squeezed if it has grown too wide. */
function rewrite(line, text, group) {
  const shape = group.querySelector(SHAPES).getBBox();
  line.textContent = text;
  line.removeAttribute("textLength");
  if (!group.matches(".node")) return;
  line.setAttribute("text-anchor", "middle");
  line.setAttribute("x", shape.x + shape.width / 2);
  if (line.getComputedTextLength() > shape.width - 6) {
    line.setAttribute("textLength", shape.width - 6);
    line.setAttribute("lengthAdjust", "spacingAndGlyphs");
  }
}
