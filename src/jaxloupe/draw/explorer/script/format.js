// Numbers as the tables print them.

function scaled(number, units) {
  let value = Number(number.toPrecision(3));
  let unit = 0;
  for (; value >= 1000 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(6))} ${units[unit]}`.trim();
}

const inFull = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${inFull(number)} ${noun}${number === 1 ? "" : "s"}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const inUnits = {
  count: (number) => scaled(number, ["", "k", "M", "G", "T", "P", "E"]),
  bytes: (number) => scaled(number, ["bytes", "kB", "MB", "GB", "TB"]),
  seconds: (number) => scaled(number * 1e9, ["ns", "µs", "ms", "s"]),
  rms: (number) => (number === Infinity ? "not finite" : number < 1e-3 || number >= 1e4 ? number.toExponential(2) : scaled(number, [""])),
};

/** Returns the first text with a star for each number in which the last differs: `blocks[*].mlp`. */
function sharedName(first, last) {
  const [ours, theirs] = [first, last].map((name) => name.split(/(\d+)/));
  return ours.map((piece, i) => (piece === theirs[i] || i % 2 === 0 ? piece : "*")).join("");
}
