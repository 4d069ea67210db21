// Views describe elements, and `patch` makes the page match. Text only ever enters it as text nodes.
// A node is kept wherever it can be, and with it the focus, a selection or a click that is under way.

const PROPERTIES = ["value", "checked", "style"];
const drawn = new WeakMap();

export const h = (tag, props, ...children) => ({ tag, props, children: children.flat() });

// A child that is left out is drawn as empty text, so that those after it keep their places.
export function patch(parent, children) {
  const old = drawn.get(parent)?.nodes ?? [];
  const nodes = children.map((child, at) => (child?.tag ? element(old[at], child) : text(old[at], child || "")));
  nodes.forEach((node, at) => {
    if (!old[at]) parent.append(node);
    else if (old[at] !== node) old[at].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
  drawn.set(parent, { nodes });
}

function text(node, content) {
  if (!(node instanceof Text)) return new Text(content);
  if (node.data !== content) node.data = content;
  return node;
}

function element(old, { tag, props, children }) {
  const isSame = old?.localName === tag && drawn.get(old).props.key === props.key;
  const node = isSame ? old : document.createElement(tag);
  const before = drawn.get(node)?.props ?? {};
  patch(node, children);
  drawn.get(node).props = props;
  for (const name of Object.keys({ ...before, ...props })) {
    const current = name === "value" || name === "checked" ? node[name] : before[name]; // The user changes these.
    if (name !== "key" && props[name] !== current) set(node, name, props[name]);
  }
  return node;
}

function set(node, name, value) {
  if (name.startsWith("on")) node[name] = value;
  else if (PROPERTIES.includes(name)) node[name] = value ?? "";
  else if (value === undefined || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
