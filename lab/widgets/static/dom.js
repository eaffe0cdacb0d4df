// Making elements. Text only ever goes in as text nodes, so nothing that a user wrote is markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const label = (x, y, words, attributes = {}) => svg("text", { x, y, ...attributes }, words);

export const picture = (width, height, description, ...children) =>
  svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": description },
    ...children,
  );

export const panel = (name, title, ...children) =>
  html("section", { class: `cl-panel cl-${name}` }, html("h4", {}, title), ...children);

export const note = (words) => words && html("p", { class: "cl-note" }, words);

export const button = (words, name, onclick) =>
  html("button", { type: "button", "aria-label": name, title: name, onclick }, words);

export function choice(name, options, value, onchange) {
  const items = options.map(([key, words]) => html("option", { value: key }, words));
  const select = html("select", { "aria-label": name, title: name }, items);
  select.value = value;
  select.addEventListener("change", () => onchange(select.value));
  return select;
}

/** Entries are [a small picture, its meaning]. */
export const legend = (entries) =>
  html(
    "div",
    { class: "cl-legend" },
    entries.map(([sample, words]) =>
      html("span", {}, svg("svg", { viewBox: "0 0 30 14", "aria-hidden": true }, sample), words),
    ),
  );

/** Give an element details on hover or focus. They are worked out only then. */
export function explain(element, details) {
  element.details = details;
  return element;
}

export function tooltips(root) {
  const tip = html("div", { class: "cl-tip", role: "tooltip", hidden: "" });
  const update = (event) => {
    let element = event.target;
    while (element && element !== root && !element.details) element = element.parentNode;
    const words = element?.details?.(event);
    tip.hidden = !words;
    if (!words) return;
    tip.textContent = words;
    const [box, target] = [root.getBoundingClientRect(), element.getBoundingClientRect()];
    const x = (event.clientX ?? target.right) - box.left + 14;
    const y = (event.clientY ?? target.bottom) - box.top + 14;
    tip.style.left = `${Math.max(0, Math.min(x, box.width - tip.offsetWidth - 4))}px`;
    tip.style.top = `${y + tip.offsetHeight > box.height ? y - tip.offsetHeight - 24 : y}px`;
  };
  root.onpointermove = update;
  root.addEventListener("focusin", update);
  root.onpointerleave = () => (tip.hidden = true);
  root.append(tip);
}

/** Where a pointer is, in the coordinates of an SVG picture. */
export const pointIn = (canvas, event) =>
  new DOMPoint(event.clientX, event.clientY).matrixTransform(canvas.getScreenCTM().inverse());

/** Let the up and down arrows move among radio buttons. A notebook would keep those keys. */
export function arrowsAmong(radios) {
  radios.forEach((radio, i) => {
    const move = (step) => () => {
      const next = radios.at((i + step) % radios.length);
      next.focus();
      next.click();
    };
    onKeys(radio, { ArrowUp: move(-1), ArrowDown: move(1) });
  });
}

/** Handle keys by name, and keep them from scrolling the page or reaching the notebook. */
export function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]();
  });
}
