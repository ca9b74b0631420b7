// One scrubber for every picture, bar and line. Names reach the page as text, never as markup.
(() => {
  const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#8A8F98"];
  const STEPS_PER_SECOND = 12;
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("timeline-data").textContent);
  const scrubber = byId("scrubber");
  const last = data.steps - 1;

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function draw(parent, tag, attributes) {
    const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    return parent.appendChild(shape);
  }

  const format = (x) => (x === null ? "–" : Math.abs(x) < 1e-3 && x ? x.toExponential(0) : String(+x.toPrecision(3)));
  const caption = (title, series) => (series.omitted ? `${title} (${series.omitted} smaller ones left out)` : title);

  // One scale for the whole episode: its ends, and each number's place between them in percent.
  function scale(series, withZero) {
    const known = series.values.flat().filter((x) => x !== null).concat(withZero ? [0] : []);
    const [low, high] = [Math.min(...known), Math.max(...known)];
    return [low, high, (x) => (high > low ? (100 * (x - low)) / (high - low) : 50)];
  }

  // Each of the next three builds a figure, and returns the function that sets it to a step.
  function picture([title, sources]) {
    const figure = add(byId("moment"), "figure");
    add(figure, "figcaption", { textContent: title });
    const image = add(figure, "img", { alt: title });
    return (step) => (image.src = sources[step]);
  }

  function bars([title, series]) {
    const figure = add(byId("moment"), "figure");
    add(figure, "figcaption", { textContent: caption(title, series) });
    const [, , place] = scale(series, true);
    const setters = series.names.map((name, column) => {
      const row = add(figure, "div", { className: "bar" });
      add(row, "span", { textContent: name, title: name });
      const fill = add(add(row, "div", { className: "track" }), "div");
      const number = add(row, "span");
      return (step) => {
        const value = series.values[step][column];
        fill.style.left = `${place(Math.min(value, 0))}%`;
        fill.style.width = `${Math.abs(place(value) - place(0))}%`;
        fill.style.background = COLOURS[value < 0 ? 1 : 0];
        number.textContent = format(value);
        row.classList.toggle("taken", series.marked[step] === name);
      };
    });
    return (step) => setters.forEach((set) => set(step));
  }

  function line([title, series]) {
    const figure = add(byId("lines"), "figure");
    const [low, high, place] = scale(series, false);
    const legend = add(figure, "figcaption", { textContent: `${caption(title, series)}, from ${format(low)} to ${format(high)}` });
    const chart = draw(figure, "svg", { viewBox: `-0.5 -5 ${data.steps} 110`, preserveAspectRatio: "none" });
    if (low < 0 && high > 0) draw(chart, "path", { d: `M-1 ${100 - place(0)}H${data.steps}`, stroke: "#d8dee4" });
    const labels = series.names.map((_, column) => {
      const values = series.values.map((row) => row[column]);
      const point = (x, step) => (x === null ? "" : `${(values[step - 1] ?? null) === null ? "M" : "L"}${step} ${100 - place(x)}`);
      const colour = COLOURS[column % COLOURS.length];
      draw(chart, "path", { d: values.map(point).join(""), stroke: colour, "stroke-width": 1.5 });
      return add(legend, "span", { style: `border-color: ${colour}` });
    });
    const cursor = draw(chart, "path", { stroke: "#1c2128" });
    chart.onclick = (event) => {
      const box = chart.getBoundingClientRect();
      go(Math.floor(((event.clientX - box.left) / box.width) * data.steps));
    };
    return (step) => {
      cursor.setAttribute("d", `M${step} -5V105`);
      labels.forEach((label, n) => (label.textContent = `${series.names[n]} ${format(series.values[step][n])}`));
    };
  }

  const lines = data.lines.map(line);
  let moment = [];

  function choose(view) {
    byId("moment").replaceChildren();
    byId("views").lastElementChild.textContent = view?.note ?? "";
    const shown = view ? [data.always, view] : [data.always];
    moment = [...shown.flatMap((each) => each.pictures).map(picture), ...shown.flatMap((each) => each.bars).map(bars)];
    show(scrubber.valueAsNumber);
  }

  function show(step) {
    scrubber.value = step; // The input keeps it in range.
    byId("step").textContent = `Step ${scrubber.value}`;
    for (const set of [...moment, ...lines]) set(scrubber.valueAsNumber);
  }

  // The address names the step, so that it can be shared.
  function go(step) {
    show(step);
    history.replaceState(null, "", `#step=${scrubber.value}`);
  }

  function jump(step) {
    go(step);
    byId("timeline").scrollIntoView();
  }

  function followAddress() {
    const match = location.hash.match(/^#step=(\d+)$/);
    if (match) jump(+match[1]);
  }

  let timer = null;
  function togglePlay() {
    if (!timer && scrubber.valueAsNumber === last) show(0);
    const advance = () => (scrubber.valueAsNumber < last ? show(scrubber.valueAsNumber + 1) : togglePlay());
    timer = timer ? clearInterval(timer) : setInterval(advance, 1000 / STEPS_PER_SECOND);
    byId("play").textContent = timer ? "Pause" : "Play";
  }

  scrubber.max = last;
  scrubber.value = data.bookmarks[0]?.[1] ?? 0; // At the first step, nothing has happened yet.
  scrubber.oninput = () => show(scrubber.valueAsNumber);
  scrubber.onchange = () => go(scrubber.valueAsNumber);
  byId("play").onclick = togglePlay;
  addEventListener("hashchange", followAddress);
  addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey || event.metaKey || event.target.matches("input, select")) return;
    go(scrubber.valueAsNumber + move);
  });
  addEventListener("click", (event) => {
    const source = event.target.closest("[data-row]");
    if (source) jump(+source.dataset.row);
  });
  for (const [name, step] of data.bookmarks) {
    add(byId("bookmarks"), "a", { textContent: `${name}: step ${step}.`, href: `#step=${step}` }).after(" ");
  }
  const menu = byId("views").querySelector("select");
  for (const [name] of data.views) add(menu, "option", { textContent: name });
  menu.onchange = () => choose(data.views[menu.selectedIndex][1]);
  byId("views").hidden = !data.views.length;
  choose(data.views[0]?.[1]);
  followAddress();
})();
