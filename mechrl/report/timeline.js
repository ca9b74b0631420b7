// One scrubber for every picture, bar and line. Names reach the page as text, never as markup.
(() => {
  const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#8A8F98"];
  const STEPS_PER_SECOND = 12;
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("timeline-data").textContent);
  const [scrubber, clipMenu, viewMenu] = [byId("scrubber"), byId("clips"), byId("views").lastElementChild];
  const frameOfRow = new Map(data.rows.map((row, frame) => [row, frame]));
  // The chosen clip's frames, and for each figure the function that sets it to one.
  let [frames, moment, lines] = [[], [], []];

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function draw(parent, tag, attributes) {
    const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    return parent.appendChild(shape);
  }

  const format = (x) => (x === null ? "–" : Math.abs(x) < 1e-3 && x ? x.toExponential(0) : String(+x.toPrecision(Math.abs(x) < 0.1 ? 2 : 3)));
  const caption = (title, { names, omitted }) => (omitted ? `${title} (${names.length} largest of ${names.length + omitted})` : title);
  const range = (rows) => rows.flat().reduce(([low, high], x) => (x === null ? [low, high] : [Math.min(low ?? x, x), Math.max(high ?? x, x)]), [null, null]);
  const percent = (low, high) => (x) => (high > low ? (100 * (x - low)) / (high - low) : 50);

  function film([title, sources, legend]) {
    const figure = add(byId("moment"), "figure");
    add(figure, "figcaption", { textContent: title });
    const image = add(figure, "img", { alt: title });
    image.onload = () => (image.style.imageRendering = image.naturalWidth < image.width ? "pixelated" : "auto");
    if (legend.length) {
      const scale = add(figure, "div", { className: "legend" });
      scale.style.backgroundImage = `linear-gradient(to right, ${legend.map(([colour]) => colour)})`;
      for (const [, label] of legend) add(scale, "span", { textContent: label });
    }
    return (frame) => (image.src = sources[frame]);
  }

  // One scale for all frames, which is centred on zero if it has both signs.
  function bars([title, series]) {
    const figure = add(byId("moment"), "figure", { className: "bars" });
    add(figure, "figcaption", { textContent: caption(title, series) });
    const [low, high] = series.ends ?? range(series.values);
    const size = Math.max(-low, high);
    const place = percent(low < 0 ? -size : 0, high > 0 ? size : 0);
    const setters = series.names.map((name, column) => {
      const row = add(figure, "div", { className: "bar" });
      add(row, "span", { textContent: name, title: name });
      const fill = add(add(row, "div", { className: "track" }), "div");
      const number = add(row, "span");
      return (frame) => {
        const value = series.values[frame][column];
        fill.style.left = `${place(Math.min(value, 0))}%`;
        fill.style.width = `${Math.abs(place(value) - place(0))}%`;
        fill.style.background = COLOURS[value < 0 ? 1 : 0];
        number.textContent = series.ends && value !== null ? value.toFixed(2) : format(value);
        row.classList.toggle("taken", series.marked[frame] === column);
      };
    });
    return (frame) => setters.forEach((set) => set(frame));
  }

  function line([title, series]) {
    const figure = add(byId("lines"), "figure");
    const rows = frames.map((frame) => series.values[frame]);
    const [low, high] = range(rows);
    const place = percent(low, high);
    const ends = low === high ? `always ${format(low)}` : `from ${format(low)} to ${format(high)}`;
    const legend = add(figure, "figcaption", { textContent: `${caption(title, series)}, ${ends}` });
    const chart = draw(figure, "svg", { viewBox: `-0.5 -8 ${frames.length} 116`, preserveAspectRatio: "none" });
    if (low < 0 && high > 0) draw(chart, "path", { d: `M-0.5 ${100 - place(0)}h${frames.length}`, stroke: "#d8dee4" });
    // Examples are moments of different episodes, so they are dots and not a line.
    const isRun = frames.every((frame, at) => !at || data.rows[frame] === data.rows[frames[at - 1]] + 1);
    const labels = series.names.map((_, column) => {
      const joins = (at) => isRun && at > 0 && rows[at - 1][column] !== null;
      const points = rows.map(({ [column]: x }, at) => (x === null ? "" : `${joins(at) ? "L" : "M"}${at} ${100 - place(x)}h0`));
      const colour = COLOURS[column % COLOURS.length];
      draw(chart, "path", { d: points.join(""), stroke: colour, "stroke-width": isRun ? 1.5 : 7 });
      return add(legend, "span", { style: `border-color: ${colour}` });
    });
    const cursor = draw(chart, "path", { stroke: "#1c2128" });
    chart.onclick = (event) => {
      const box = chart.getBoundingClientRect();
      go(Math.floor(((event.clientX - box.left) / box.width) * frames.length));
    };
    return (frame) => {
      cursor.setAttribute("d", `M${scrubber.value} -8V108`);
      labels.forEach((label, n) => (label.textContent = `${series.names[n]} ${format(series.values[frame][n])}`));
    };
  }

  function chooseView() {
    const view = data.views[viewMenu.selectedIndex]?.[1];
    const shown = view ? [data.always, view] : [data.always];
    byId("moment").replaceChildren();
    byId("note").textContent = view?.note ?? "";
    moment = [...shown.flatMap((each) => each.films).map(film), ...shown.flatMap((each) => each.bars).map(bars)];
  }

  function chooseClip(index) {
    clipMenu.selectedIndex = index;
    frames = data.clips[index][1].map((row) => frameOfRow.get(row));
    scrubber.max = frames.length - 1;
    byId("lines").replaceChildren();
    lines = data.lines.map(line);
  }

  function show(at) {
    scrubber.value = at; // The input keeps it in range.
    const frame = frames[scrubber.value];
    byId("step").textContent = `Episode ${data.episode[frame]}, step\u00a0${data.step[frame]}`;
    for (const set of [...moment, ...lines]) set(frame);
  }

  // The address names the recording's row, so that it can be shared.
  function go(at) {
    show(at);
    history.replaceState(null, "", `#row=${data.rows[frames[scrubber.value]]}`);
  }

  function goToRow(row, clipName) {
    const holding = data.clips.filter(([, rows]) => rows.includes(row));
    const clip = holding.find(([name]) => name === clipName) ?? holding[0];
    if (!clip) return;
    chooseClip(data.clips.indexOf(clip));
    go(clip[1].indexOf(row));
    byId("timeline").scrollIntoView();
  }

  function followAddress() {
    const match = location.hash.match(/^#row=(\d+)$/);
    if (match) goToRow(+match[1]);
  }

  let timer = null;
  function togglePlay() {
    const isAtEnd = () => scrubber.value === scrubber.max;
    if (!timer && isAtEnd()) show(0);
    const advance = () => (isAtEnd() ? togglePlay() : show(scrubber.valueAsNumber + 1));
    timer = timer ? clearInterval(timer) : setInterval(advance, 1000 / STEPS_PER_SECOND);
    byId("play").textContent = timer ? "Pause" : "Play";
    if (!timer) go(scrubber.valueAsNumber);
  }

  scrubber.oninput = () => show(scrubber.valueAsNumber);
  scrubber.onchange = () => go(scrubber.valueAsNumber);
  clipMenu.onchange = () => (chooseClip(clipMenu.selectedIndex), go(0));
  viewMenu.onchange = () => (chooseView(), show(scrubber.valueAsNumber));
  byId("play").onclick = togglePlay;
  addEventListener("hashchange", followAddress);
  addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey || event.metaKey || event.target.matches("input[type=search]")) return;
    event.preventDefault(); // The scrubber, or a menu that has the focus, would move as well.
    go(scrubber.valueAsNumber + move * (event.shiftKey ? 10 : 1));
  });
  addEventListener("click", (event) => {
    const example = event.target.closest("[data-row]");
    if (!example) return;
    event.preventDefault();
    if (timer) togglePlay();
    goToRow(+example.dataset.row, example.dataset.clip);
    scrubber.focus({ preventScroll: true });
    byId("back").hidden = false;
    byId("back").onclick = () => {
      byId("back").hidden = true;
      example.scrollIntoView({ block: "center" });
      example.focus({ preventScroll: true });
    };
  });

  for (const [name] of data.clips) add(clipMenu, "option", { textContent: name });
  for (const [name] of [...data.views, ["none"]]) add(viewMenu, "option", { textContent: name });
  for (const [name, row] of data.bookmarks) add(byId("bookmarks"), "a", { textContent: name, href: `#row=${row}` }).after(" ");
  byId("views").hidden = !data.views.length;
  chooseView();
  chooseClip(0);
  // At the first step, nothing has happened yet.
  show(data.clips[0][1].indexOf(data.bookmarks[0]?.[1]));
  followAddress();
})();
