// The explorer's front end. It computes no probability: it asks session.py, and draws the replies.
// Names reach the page only as text nodes and attribute values, never as markup.

const SVG = "http://www.w3.org/2000/svg";
// Scales. Below each of `far`, `farther` and `remote`, a card shows less, and larger.
const ZOOM = { least: 0.02, most: 4, fitted: 1.25, legible: 0.85, far: 0.62, farther: 0.33, remote: 0.13, step: 1.3 };
const MARGIN = 24; // pixels kept clear around what is fitted or revealed
const DRAG = 4; // pixels that a pointer moves before a click becomes a drag
const PAN = 60; // pixels for each arrow key
const MOST_MATCHES = 12;
const MOST_CRUMBS = 4;
const GROUPS = ["belief", "reasons", "table"]; // of the details, from the top down
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEYS = [
  ["/", "search"],
  ["Tab", "go to the next node or state"],
  ["← → ↑ ↓", "move among them, or pan"],
  ["Enter", "set or clear a state, or select a node"],
  ["+ − 0", "zoom in, zoom out, fit"],
  ["Esc", "go back, or deselect"],
];

/** An element. Attributes named `on…` are listeners, and children that are strings become text. */
function element(tag, attributes = {}, ...children) {
  const drawn = ["svg", "g", "path"].includes(tag);
  const made = drawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value != null) made.setAttribute(name, value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

const div = (name, ...children) => element("div", { class: name }, ...children);
const span = (name, ...children) => element("span", { class: name }, ...children);
const button = (text, onclick, attributes = {}) => element("button", { type: "button", onclick, ...attributes }, text);
const percent = (share) => `${100 * share}%`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function setAttribute(target, name, value) {
  if (value == null) target.removeAttribute(name);
  else if (target.getAttribute(name) !== String(value)) target.setAttribute(name, value);
}

/** A window on a larger drawing, with zoom and pan by mouse, touch and keyboard. */
class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  size = { width: 1, height: 1 };
  pointers = new Map();
  dragged = false;
  fitted = true; // Until the user moves it, the drawing follows the window's size.

  constructor(label, ownsWheel) {
    this.content = div("ddc-content");
    const controls = div(
      "ddc-zoom",
      button("+", () => this.zoom(ZOOM.step), { "aria-label": "Zoom in" }),
      button("−", () => this.zoom(1 / ZOOM.step), { "aria-label": "Zoom out" }),
      button("Fit", () => this.fit()),
    );
    const listeners = {
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.pointers.delete(event.pointerId),
      onpointercancel: (event) => this.pointers.delete(event.pointerId),
      onkeydown: (event) => this.key(event),
      onfocusin: (event) => this.pointers.size || this.reveal(event.target),
    };
    const attributes = { class: "ddc-viewport", tabindex: 0, role: "group", "aria-label": label };
    this.frame = element("div", { ...attributes, ...listeners }, controls, this.content);
    // The click that ends a drag is not meant for what lies under it.
    this.frame.addEventListener("click", (event) => this.dragged && event.detail && event.stopPropagation(), true);
    this.frame.addEventListener("wheel", (event) => this.wheel(event, ownsWheel), { passive: false });
    new ResizeObserver(() => this.fitted && this.fit()).observe(this.frame);
  }

  place(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale, fitted: false });
    this.content.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    for (const level of ["far", "farther", "remote"]) this.content.classList.toggle(`ddc-${level}`, scale < ZOOM[level]);
  }

  centre({ x = 0, y = 0, width, height }, scale) {
    const { clientWidth, clientHeight } = this.frame;
    this.place(clientWidth / 2 - (x + width / 2) * scale, clientHeight / 2 - (y + height / 2) * scale, scale);
  }

  fit() {
    const across = (this.frame.clientWidth - 2 * MARGIN) / this.size.width;
    const down = (this.frame.clientHeight - 2 * MARGIN) / this.size.height;
    if (across > 0) this.centre(this.size, Math.min(across, down, ZOOM.fitted));
    this.fitted = true;
  }

  /** Fit the drawing, or if that is too small to read, go to the box that `landmark` gives. */
  start(landmark) {
    this.fit();
    if (this.scale < ZOOM.remote) this.centre(landmark(), ZOOM.legible);
  }

  /** Where an element lies in the drawing. */
  boxOf(target) {
    const origin = this.content.getBoundingClientRect();
    const { left, top, width, height } = target.getBoundingClientRect();
    const { scale } = this;
    return { x: (left - origin.left) / scale, y: (top - origin.top) / scale, width: width / scale, height: height / scale };
  }

  /** Zoom about a point of the window, by default its middle. */
  zoom(factor, event) {
    const box = this.frame.getBoundingClientRect();
    const x = event ? event.clientX - box.left : box.width / 2;
    const y = event ? event.clientY - box.top : box.height / 2;
    const scale = clamp(this.scale * factor, Math.min(ZOOM.least, this.scale), ZOOM.most);
    const change = scale / this.scale;
    this.place(x - (x - this.x) * change, y - (y - this.y) * change, scale);
  }

  reveal(target) {
    if (!this.content.contains(target)) return;
    const outer = this.frame.getBoundingClientRect();
    const inner = target.getBoundingClientRect();
    const shift = (start, end) => (start > 0 ? start + MARGIN : end < 0 ? end - MARGIN : 0);
    const x = shift(outer.left - inner.left, outer.right - inner.right);
    const y = shift(outer.top - inner.top, outer.bottom - inner.bottom);
    if (x || y) this.place(this.x + x, this.y + y);
  }

  wheel(event, ownsWheel) {
    // In a notebook the wheel scrolls the page, until the user has turned to the drawing.
    if (!(ownsWheel || event.ctrlKey || this.frame.matches(":focus-within"))) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    this.zoom(Math.exp(-clamp(pixels * (event.ctrlKey ? 5 : 1), -150, 150) / 450), event);
  }

  press(event) {
    this.dragged = false;
    if (event.button === 0 && !event.target.closest("input, .ddc-zoom")) this.pointers.set(event.pointerId, event);
  }

  move(event) {
    if (!event.buttons) this.pointers.delete(event.pointerId);
    const last = this.pointers.get(event.pointerId);
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    if (!last || (!this.dragged && distance(event, last) < DRAG)) return;
    this.dragged = true;
    this.frame.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, event);
    const other = [...this.pointers.values()].find((each) => each !== event);
    if (other) this.zoom(distance(event, other) / (distance(last, other) || 1), other);
    else this.place(this.x + event.clientX - last.clientX, this.y + event.clientY - last.clientY);
  }

  key(event) {
    if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
    const arrow = ARROWS[event.key];
    if (arrow) this.place(this.x - PAN * arrow[0], this.y - PAN * arrow[1]);
    else if (event.key === "+" || event.key === "=") this.zoom(ZOOM.step);
    else if (event.key === "-") this.zoom(1 / ZOOM.step);
    else if (event.key === "0") this.fit();
    else return;
    event.preventDefault();
  }
}

/** A belief beside its prior, as rows.py describes it. The element is reused, so that it keeps the focus. */
class Row {
  constructor(name, onState) {
    this.name = name;
    this.label = span("ddc-label");
    this.bar = span("ddc-bar");
    this.priorBar = span("ddc-prior-bar");
    this.text = span("ddc-value");
    this.priorText = span("ddc-prior");
    this.interval = span("ddc-interval");
    this.track = span("ddc-track", this.bar, this.priorBar);
    const parts = [this.label, this.track, this.text, this.priorText, this.interval];
    const onclick = () => this.state != null && onState(this.state);
    this.root = element("button", { type: "button", class: "ddc-row", onclick }, ...parts);
  }

  show(row, observed) {
    const shown = JSON.stringify([row, observed]);
    if (shown === this.shown) return;
    this.shown = shown;
    this.state = row.state;
    const spoken = `${this.name} ${row.label} ${row.text ?? ""}${row.priorText ? `, prior ${row.priorText}` : ""}`;
    setAttribute(this.root, "title", spoken);
    setAttribute(this.root, "aria-label", spoken);
    setAttribute(this.root, "aria-pressed", row.state == null ? null : row.state === observed);
    setAttribute(this.root, "tabindex", row.state == null ? -1 : null);
    this.root.classList.toggle("ddc-number", "interval" in row);
    setText(this.label, row.label);
    setText(this.text, row.text ?? "");
    setText(this.priorText, row.priorText ?? "");
    setText(this.interval, row.interval ?? "");
    this.track.hidden = row.text === undefined;
    Row.stretch(this.bar, row.share, row.span);
    Row.stretch(this.priorBar, row.priorShare, row.priorSpan);
  }

  /** A bar runs from zero to a share, or over an interval with a dot at its mean. */
  static stretch(bar, share, interval) {
    const [low, mean, high] = interval ?? [0, 0, share ?? 0];
    bar.hidden = share == null && !interval;
    bar.style.left = percent(low);
    bar.style.width = percent(high - low);
    if (interval) bar.style.setProperty("--mean", percent(high > low ? (mean - low) / (high - low) : 0));
  }
}

/** One node of the network. */
class Card {
  rows = [];

  constructor(node, explorer) {
    this.node = node;
    this.explorer = explorer;
    const onclick = ({ target }) => target === this.root && this.title && explorer.visit(this);
    const attributes = { class: `ddc-card ddc-${node.kind}`, onclick, onkeydown: (event) => this.key(event) };
    this.root = element("div", { ...attributes, role: "group", "aria-label": node.title, title: node.title });
    const box = { left: node.x, top: node.y, width: node.width, height: node.height };
    for (const [side, pixels] of Object.entries(box)) this.root.style[side] = `${pixels}px`;
    this.body = div("ddc-rows");
    if (node.kind === "factor") return;
    const described = { class: "ddc-title", "aria-label": node.title, "aria-description": node.kind };
    this.title = button(span("ddc-name", node.title), () => explorer.select(this), described);
    if (node.kind !== "variable") this.title.append(span("ddc-kind", node.kind));
    this.root.append(this.title, this.body);
    if (node.field) {
      const onchange = () => explorer.type(node.name, this.field.value.trim());
      this.field = element("input", { placeholder: node.field, "aria-label": `Value of ${node.title}`, onchange });
      this.root.append(this.field);
    }
  }

  show({ rows = [], note = "" }, finding) {
    const { name, title } = this.node;
    this.root.classList.toggle("ddc-observed", finding !== undefined);
    if (rows.length !== this.rows.length || note !== this.note) {
      this.note = note;
      this.rows = rows.map(() => new Row(title, (state) => this.explorer.toggle(name, state)));
      this.body.replaceChildren(...this.rows.map((row) => row.root), note && div("ddc-note", note));
    }
    rows.forEach((row, place) => this.rows[place].show(row, finding?.value));
    this.showField(finding);
  }

  /** What the user is still typing is left alone. */
  showField(finding, force = false) {
    const text = finding?.text ?? "";
    if (!this.field || (!force && text === this.fieldText)) return;
    this.field.value = this.fieldText = text;
  }

  /** The arrows move through its states, and from there to the nearest card on that side. */
  key(event) {
    const [across, down] = ARROWS[event.key] ?? [];
    if (across === undefined || (across && event.target === this.field) || event.altKey) return;
    const stops = [...this.root.querySelectorAll("button:not([tabindex]), input")];
    const within = down ? stops[stops.indexOf(event.target) + down] : null;
    (within ?? this.neighbour(across, down)?.title)?.focus();
    event.preventDefault();
    event.stopPropagation();
  }

  neighbour(across, down) {
    const middle = ({ x, y, width, height }) => [x + width / 2, y + height / 2];
    const [x, y] = middle(this.node);
    const clear = across ? this.node.width / 2 : this.node.height / 2;
    const cost = (card) => {
      const [otherX, otherY] = middle(card.node);
      const ahead = (otherX - x) * across + (otherY - y) * down;
      const aside = Math.abs((otherX - x) * down + (otherY - y) * across);
      return card.title && ahead > clear ? ahead + 2 * aside : Infinity;
    };
    const best = this.explorer.cards.reduce((a, b) => (cost(b) < cost(a) ? b : a));
    return cost(best) < Infinity ? best : null;
  }
}

/**
 * A region that Python fills in. It has one request under way at most, and shows only the reply to the latest.
 * Until then it is busy, and if that lasts, what it holds is veiled.
 */
class Region {
  wanted = null;
  waiting = false;

  constructor(target, ask, draw) {
    Object.assign(this, { target, ask, draw });
  }

  /** With null, any reply that is still to come is dropped. */
  async want(request) {
    this.wanted = request;
    this.target.setAttribute("aria-busy", request !== null);
    if (this.waiting) return;
    this.waiting = true;
    while (this.wanted) {
      const asked = this.wanted;
      const reply = await this.ask(asked);
      if (asked !== this.wanted) continue;
      this.wanted = null;
      this.target.setAttribute("aria-busy", false);
      this.draw(reply, asked);
    }
    this.waiting = false;
  }
}

/** A field that finds nodes by name. */
class Search {
  matches = [];
  active = 0;

  constructor(cards, onChoice) {
    Object.assign(this, { cards, onChoice });
    this.list = element("div", { class: "ddc-matches", role: "listbox", id: `ddc-${Math.random()}`, hidden: "" });
    this.input = element("input", {
      type: "search",
      placeholder: "Find a node  ( / )",
      role: "combobox",
      "aria-label": "Find a node",
      "aria-controls": this.list.id,
      "aria-expanded": false,
      oninput: () => this.find(),
      onkeydown: (event) => this.key(event),
      onblur: () => this.close(),
    });
    this.root = div("ddc-search", this.input, this.list);
  }

  find() {
    const text = this.input.value.trim().toLowerCase();
    const place = (card) => card.node.title.toLowerCase().indexOf(text);
    const found = text ? this.cards.filter((card) => card.title && place(card) >= 0) : [];
    found.sort((a, b) => place(a) - place(b) || a.node.title.length - b.node.title.length);
    this.matches = found.slice(0, MOST_MATCHES);
    const options = this.matches.map((card, number) => {
      const onmousedown = (event) => {
        event.preventDefault();
        this.choose(card);
      };
      return element("div", { role: "option", id: `${this.list.id}-${number}`, onmousedown }, card.node.title);
    });
    this.list.replaceChildren(...(found.length ? options : [div("ddc-note", "No node has that name.")]));
    this.list.hidden = !text;
    this.input.setAttribute("aria-expanded", Boolean(text));
    this.activate(0);
  }

  activate(number) {
    this.active = clamp(number, 0, this.matches.length - 1);
    [...this.list.children].forEach((option, place) => option.setAttribute("aria-selected", place === this.active));
    setAttribute(this.input, "aria-activedescendant", this.list.children[this.active]?.id);
  }

  key(event) {
    if (event.key === "ArrowDown") this.activate(this.active + 1);
    else if (event.key === "ArrowUp") this.activate(this.active - 1);
    else if (event.key === "Enter" && this.matches.length) this.choose(this.matches[this.active]);
    else if (event.key === "Escape" && this.input.value) this.close();
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  choose(card) {
    this.close();
    this.onChoice(card);
  }

  close() {
    this.input.value = "";
    this.find();
  }
}

class Explorer {
  findings = new Map(); // those of the beliefs on show, by name
  cards = [];
  edges = [];
  moved = []; // the items that rank the beliefs by how far they have moved
  selected = null;
  trail = []; // the pictures that were opened one from another; with none, the network is on show
  positions = new WeakMap(); // where the user left each picture of the trail, to come back to
  changes = Promise.resolve();
  pending = 0;

  /** `send` takes a request to Python, and promises the reply. */
  constructor(parent, send, ownsWheel) {
    this.ask = (request) => send(request).catch((error) => ({ error: error.message }));
    this.network = new Viewport("Network", ownsWheel);
    this.picture = new Viewport("Circuit", ownsWheel);
    this.overview = div("ddc-overview");
    // With the changes of evidence, these make six requests at most, which is what a browser allows for one server.
    this.details = GROUPS.map(() => {
      const target = div("ddc-group");
      return new Region(target, this.ask, (reply) => this.drawDetails(target, reply));
    });
    this.estimates = new Region(this.network.content, this.ask, (reply) => this.showParameters(reply));
    this.drawing = new Region(this.picture.frame, this.ask, (reply) => this.drawPicture(reply));
    this.search = new Search(this.cards, (card) => this.visit(card));
    this.tabs = [
      button("Network", () => this.open([])),
      button("Circuit", () => this.open([{ title: "Circuit", ask: "circuit" }])),
    ];
    this.name = span("ddc-model");
    this.badge = span("ddc-badge");
    this.chips = div("ddc-chips");
    this.crumbs = div("ddc-crumbs");
    this.stepHint = span("ddc-hint", "or click a box to open its step");
    this.heading = div("ddc-heading");
    this.message = element("div", { class: "ddc-message", role: "alert" });
    this.status = element("div", { class: "ddc-status", role: "status" }, "Waiting for Python…");
    const panel = div("ddc-parts", this.overview, ...this.details.map((region) => region.target));
    const legend = span("ddc-legend", span("ddc-key"), "belief", span("ddc-key ddc-key-prior"), "prior");
    this.root = element(
      "div",
      { class: "ddc-explorer", onkeydown: (event) => this.key(event), "data-lm-suppress-shortcuts": true },
      div("ddc-toolbar", this.name, div("ddc-tabs", ...this.tabs), this.badge, this.search.root),
      this.chips,
      div(
        "ddc-main",
        element("aside", { class: "ddc-panel", "aria-label": "Details" }, this.heading, panel),
        div("ddc-stage", this.crumbs, this.network.frame, this.picture.frame, this.message),
      ),
      div("ddc-footer", this.status, legend),
    );
    parent.append(this.root);
    this.open([]);
    this.select(null);
  }

  async start() {
    const { layout, beliefs, error } = await this.ask({ ask: "open" });
    if (error) return this.showError({ error });
    this.remark = layout.remark;
    this.name.textContent = layout.name;
    this.cards.push(...layout.nodes.map((node) => new Card(node, this)));
    this.named = new Map(this.cards.map((card) => [card.node.name, card]));
    this.edges = layout.edges.map(({ tail, head, line, arrow }) => {
      const paths = [element("path", { d: line }), arrow && element("path", { d: arrow, class: "ddc-arrow" })];
      const informs = layout.nodes[head].kind === "decision" ? "ddc-informs" : null;
      return { ends: [this.cards[tail], this.cards[head]], root: element("g", { class: informs }, ...paths) };
    });
    const { width, height } = layout;
    const lines = element("svg", { class: "ddc-edges", width, height }, ...this.edges.map((edge) => edge.root));
    this.showBeliefs(beliefs);
    this.network.content.append(lines, ...this.cards.map((card) => card.root));
    this.network.size = { width, height };
    this.network.start(() => this.hub().node);
  }

  /** Where a network opens that is too large to show whole: at a finding, or else where most edges meet. */
  hub() {
    const degrees = new Map(this.cards.map((card) => [card, 0]));
    for (const card of this.edges.flatMap((edge) => edge.ends)) degrees.set(card, degrees.get(card) + 1);
    const observed = this.cards.find((card) => this.findings.has(card.node.name));
    return observed ?? this.cards.reduce((a, b) => (degrees.get(b) > degrees.get(a) ? b : a));
  }

  // Evidence

  /**
   * Changes are answered one at a time and in order, each from the last findings that were possible.
   * So no reply can overtake another, and an impossible change spoils none that follows it.
   */
  change(edit) {
    this.root.setAttribute("aria-busy", ++this.pending > 0);
    const apply = async () => {
      const findings = new Map(this.pairs());
      edit(findings);
      const reply = await this.ask({ ask: "beliefs", findings: [...findings] });
      if (reply.error) this.showError(reply);
      else this.showBeliefs(reply);
    };
    this.changes = this.changes
      .then(apply)
      .catch((error) => this.showError({ error: error.message }))
      .finally(() => this.root.setAttribute("aria-busy", --this.pending > 0));
    return this.changes;
  }

  pairs() {
    return [...this.findings.values()].map(({ name, value }) => [name, value]);
  }

  toggle(name, state) {
    this.change((findings) => (findings.get(name) === state ? findings.delete(name) : findings.set(name, state)));
  }

  /** Empty text clears the finding. */
  async type(name, text) {
    await this.change((findings) => (text ? findings.set(name, text) : findings.delete(name)));
    // A test such as "> 65" becomes a finding with a name of its own, and refused text becomes none.
    const card = this.named.get(name);
    if (card?.field?.value.trim() === text) card.showField(this.findings.get(name), true);
  }

  showBeliefs({ findings, cards, moved, lines, exact, converged }) {
    this.findings = new Map(findings.map((finding) => [finding.name, finding]));
    this.showCards(cards);
    this.moved = moved;
    this.dismiss();
    this.root.classList.toggle("ddc-approximate", !exact);
    this.badge.textContent = exact ? "Exact" : converged ? "Approximate" : "Approximate, not converged";
    this.status.title = this.status.textContent = [...lines, this.remark].filter(Boolean).join("  ·  ");
    this.drawChips(findings);
    if (cards.includes(null)) this.estimates.want({ ask: "parameters", findings: this.pairs() });
    this.askDetails();
    this.askPicture();
  }

  showCards(cards) {
    this.cards.forEach((card, place) => cards[place] && card.show(cards[place], this.findings.get(card.node.name)));
  }

  showParameters({ cards, error }) {
    this.showCards(cards ?? this.cards.map(({ node }) => node.kind === "parameter" && { note: error }));
  }

  drawChips(findings) {
    const chips = findings.map(({ name, label }) =>
      button(span("ddc-name", label), () => this.type(name, ""), { class: "ddc-chip", "aria-label": `Clear ${label}` }),
    );
    const clear = button("Clear all", () => this.change((all) => all.clear()), { class: "ddc-link" });
    const hint = span("ddc-hint", "Click a state to observe it, and again to clear it.");
    const focused = this.chips.contains(document.activeElement);
    this.chips.replaceChildren(span("ddc-caption", "Evidence"), ...(chips.length ? [...chips, clear] : [hint]));
    if (focused) (chips[0] ?? this.viewport().frame).focus();
  }

  /** The beliefs stay as they were. */
  showError({ error, conflict }) {
    const title = conflict ? "That evidence is impossible, so it was not set." : "Nothing was changed.";
    const close = button("×", () => this.dismiss(), { class: "ddc-close", "aria-label": "Dismiss" });
    this.message.replaceChildren(close, element("strong", {}, title), div("ddc-cause", error));
    this.markConflict(conflict ?? []);
  }

  dismiss() {
    this.message.replaceChildren();
    this.markConflict([]);
  }

  markConflict(names) {
    for (const card of this.cards) card.root.classList.toggle("ddc-conflict", names.includes(card.node.name));
  }

  // The selected node

  /** Bring a node into the middle, at a size that can be read. */
  visit(card) {
    this.open([]);
    this.select(card);
    this.network.centre(card.node, Math.max(this.network.scale, ZOOM.legible));
    card.title.focus({ preventScroll: true });
  }

  select(card) {
    const focused = this.root.querySelector(".ddc-panel").contains(document.activeElement);
    this.selected?.root.classList.remove("ddc-selected");
    this.selected = card;
    card?.root.classList.add("ddc-selected");
    for (const edge of this.edges) edge.root.classList.toggle("ddc-selected", edge.ends.includes(card));
    this.root.classList.toggle("ddc-selecting", Boolean(card));
    this.heading.replaceChildren(...(card ? this.headingOf(card.node) : []));
    for (const { target } of this.details) target.replaceChildren();
    if (focused) this.viewport().frame.focus();
    if (card && !this.network.fitted) this.network.reveal(card.title); // In a narrow window, the panel may cover it.
    this.askDetails();
  }

  headingOf({ name, title, kind }) {
    const steps = { title: `Circuit near ${title}`, ask: "circuit", around: name };
    return [
      element("h2", {}, title),
      kind === "variable" ? button("In the circuit", () => this.open([steps]), { class: "ddc-link" }) : "",
      button("×", () => this.select(null), { class: "ddc-close", "aria-label": "Close the details" }),
    ];
  }

  /** What the panel holds while no node is selected. */
  guide() {
    const keys = KEYS.flatMap(([key, use]) => [element("dt", {}, element("kbd", {}, key)), element("dd", {}, use)]);
    return [
      ...(this.moved.length ? [this.section({ title: "Moved most", items: this.moved })] : []),
      element("h3", {}, "Look closer"),
      element("p", {}, "Click a node's name for its table, its parameters, why it moved and what to observe next."),
      element("p", {}, "Drag to pan, and scroll or pinch to zoom."),
      element("h3", {}, "Keys"),
      element("dl", {}, ...keys),
    ];
  }

  askDetails() {
    this.overview.replaceChildren(...(this.selected ? [] : this.guide()));
    const request = { ask: "details", findings: this.pairs(), name: this.selected?.node.name };
    GROUPS.forEach((group, place) => this.details[place].want(this.selected && { ...request, group }));
  }

  drawDetails(target, { parts, error }) {
    const stops = () => [...target.querySelectorAll("button")];
    const focused = stops().indexOf(document.activeElement);
    const scrolled = target.querySelector(".ddc-rows")?.scrollTop;
    target.replaceChildren(...(parts?.map((part) => this.section(part)) ?? [element("p", {}, error)]));
    if (scrolled) target.querySelector(".ddc-rows")?.scrollTo(0, scrolled);
    stops()[focused]?.focus({ preventScroll: true });
  }

  section({ title, items }) {
    return element("section", { "aria-label": title }, element("h3", {}, title), ...items.map((item) => this.item(item)));
  }

  /** One of the items that details.py makes. */
  item({ rows, ranking, table, numeric, parameter, chain, line }) {
    if (rows) {
      const { name, title } = this.selected.node;
      const drawn = rows.map((row) => {
        const made = new Row(title, (state) => this.toggle(name, state));
        made.show(row, this.findings.get(name)?.value);
        return made.root;
      });
      return div("ddc-rows", ...drawn);
    }
    if (ranking) return div("ddc-ranking", ...ranking.map((entry) => this.ranked(entry)));
    if (table) {
      const cell = (tag) => (text, column) => element(tag, { class: numeric.includes(column) ? "ddc-right" : null }, text);
      const lines = table.map((cells, place) => element("tr", {}, ...cells.map(cell(place ? "td" : "th"))));
      return element("div", { class: "ddc-table", tabindex: 0 }, element("table", {}, ...lines));
    }
    if (parameter === undefined) return element("p", {}, line);
    const opened = { title: `Chain of ${parameter}`, ask: "chain", name: parameter };
    const link = chain && button("Open chain", () => this.open([opened]), { class: "ddc-link" });
    return div("ddc-prior-line", span("", line), link);
  }

  ranked({ name, label, text, share }) {
    const bar = span(share < 0 ? "ddc-bar ddc-against" : "ddc-bar");
    bar.style.width = percent(Math.abs(share));
    const card = this.named.get(name);
    const attributes = { type: "button", class: "ddc-row", title: label, onclick: () => card && this.visit(card) };
    return element("button", attributes, span("ddc-label", label), span("ddc-track", bar), span("ddc-value", text));
  }

  // The circuit, its steps and the chains

  viewport() {
    return this.trail.length ? this.picture : this.network;
  }

  open(trail) {
    const focused = this.root.querySelector(".ddc-stage").contains(document.activeElement);
    const { x, y, scale, fitted } = this.picture;
    if (this.trail.length && !fitted) this.positions.set(this.trail.at(-1), [x, y, scale]);
    this.trail = trail;
    const inCircuit = trail[0]?.ask === "circuit";
    this.tabs[0].setAttribute("aria-pressed", !inCircuit);
    this.tabs[1].setAttribute("aria-pressed", inCircuit);
    this.network.frame.classList.toggle("ddc-away", trail.length > 0);
    this.picture.frame.classList.toggle("ddc-away", trail.length === 0);
    this.picture.content.replaceChildren();
    this.picture.fitted = true;
    if (this.positions.has(trail.at(-1))) this.picture.place(...this.positions.get(trail.at(-1)));
    const crumbs = [{ title: "Network" }, ...trail].map(({ title }, depth) =>
      button(title, () => this.open(trail.slice(0, depth)), { class: "ddc-link" }),
    );
    crumbs.splice(2, Math.max(crumbs.length - 2 - MOST_CRUMBS, 0));
    const onkeydown = ({ key, target }) =>
      key === "Enter" && target.value && target.reportValidity() && this.openStep(Number(target.value));
    const number = element("input", { type: "number", min: 1, placeholder: "Step", "aria-label": "Open step", onkeydown });
    this.crumbs.replaceChildren(...(trail.length ? crumbs : []), ...(inCircuit ? [number, this.stepHint] : []));
    this.stepHint.hidden = true;
    if (focused) this.viewport().frame.focus({ preventScroll: true });
    this.askPicture();
  }

  openStep(step) {
    const earlier = this.trail.findIndex((shown) => shown.step === step);
    const opened = { title: `Step ${step}`, ask: "circuit", step };
    this.open(earlier < 0 ? [...this.trail, opened] : this.trail.slice(0, earlier + 1));
  }

  askPicture() {
    const shown = this.trail.at(-1);
    this.drawing.want(shown ? { step: null, around: null, ...shown, findings: this.pairs() } : null);
  }

  drawPicture({ svg, error }) {
    const { picture } = this;
    if (error) {
      picture.content.replaceChildren(element("p", { class: "ddc-refusal" }, error));
      picture.size = { width: picture.content.firstChild.offsetWidth, height: picture.content.firstChild.offsetHeight };
      return picture.fit();
    }
    const drawing = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
    const { width, height } = drawing.viewBox.baseVal;
    drawing.setAttribute("width", width);
    drawing.setAttribute("height", height);
    for (const title of drawing.querySelectorAll("title")) title.remove();
    for (const node of drawing.querySelectorAll("g.node")) {
      const step = Number(/^step(\d+)/.exec(node.id)?.[1]);
      if (step && step !== this.trail.at(-1).step) this.linkToStep(node, step);
    }
    const first = !picture.content.querySelector("svg");
    picture.content.replaceChildren(drawing);
    this.stepHint.hidden = !drawing.querySelector('[role="button"]');
    picture.size = { width, height };
    // A thick outline marks the most expensive step, or the MAP sub-circuit.
    const landmark = () => picture.boxOf(drawing.querySelector("g.node:has([stroke-width])") ?? drawing);
    if (picture.fitted && first) picture.start(landmark);
    else if (picture.fitted) picture.fit();
  }

  linkToStep(node, step) {
    const attributes = { tabindex: 0, role: "button", "aria-label": `Open step ${step}` };
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.addEventListener("click", () => this.openStep(step));
    node.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.openStep(step);
    });
  }

  key(event) {
    if (event.key === "/" && !event.target.matches?.("input")) this.search.input.focus();
    else if (event.key !== "Escape") return;
    else if (this.message.firstChild) this.dismiss();
    else if (this.trail.length) this.open(this.trail.slice(0, -1));
    else this.select(null);
    event.preventDefault();
    event.stopPropagation();
  }
}

/** The whole page of server.py, which takes requests at its own address. */
export async function openPage() {
  const send = async (request) => {
    const response = await fetch(location.href, { method: "POST", body: JSON.stringify(request) }).catch(() => {
      throw new Error("The explorer's server does not answer. Start ddcompile explore again, and open its new address.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  };
  const explorer = new Explorer(document.body, send, true);
  document.addEventListener("keydown", (event) => event.target === document.body && explorer.key(event));
  await explorer.start();
  document.title = `${explorer.name.textContent} · ddcompile`;
}

/** anywidget's entry. Every view of a widget hears every reply, so each request has an id that no other has. */
function render({ model, el }) {
  const waiting = new Map();
  const hear = ({ id, reply }) => {
    waiting.get(id)?.(reply);
    waiting.delete(id);
  };
  const send = (request) =>
    new Promise((resolve) => {
      const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
      waiting.set(id, resolve);
      model.send({ id, request });
    });
  model.on("msg:custom", hear);
  new Explorer(el, send, false).start();
  return () => model.off("msg:custom", hear);
}

export default { render };
