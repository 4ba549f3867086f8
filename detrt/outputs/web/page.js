// Asks for the next frames only once it has drawn the last, so a slow viewer skips frames and builds no queue.
"use strict";

const PERIOD = 1000 / 15;
const GREY = [235, 235, 235];
const slider = document.querySelector("#conf");
const token = new URLSearchParams(location.search.replaceAll("+", "%2B")).get("token");
let views = [];
let moved = false;

function element(tag, text, background) {
  const made = Object.assign(document.createElement(tag), { textContent: text });
  made.style.background = background;
  return made;
}

function drawDetections(pen, detections, scale, unit) {
  const { width, height } = pen.canvas;
  const [tall, margin] = [20 * unit, 5 * unit];
  Object.assign(pen, { lineWidth: 2 * unit, font: `${14 * unit}px system-ui, sans-serif`, textBaseline: "middle" });
  const worstFirst = detections.map((found) => ({ ...found, box: found.xyxy.map((x) => x * scale) })).reverse();
  for (const { trail = [], rgb } of detections) {
    Object.assign(pen, { strokeStyle: `rgb(${rgb})`, lineJoin: "round" });
    pen.beginPath();
    for (const [x, y] of trail) pen.lineTo(x * scale, y * scale);
    pen.stroke();
  }
  pen.lineJoin = "miter";
  for (const { box: [x1, y1, x2, y2], rgb } of worstFirst) {
    pen.strokeStyle = `rgb(${rgb})`;
    pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
  }
  const tags = []; // placed best first, as the overlay of files is
  for (const { box: [x1, y1, , y2], label, confidence, tracker_id: id, rgb } of [...worstFirst].reverse()) {
    const word = id === undefined ? `${Math.round(100 * confidence)}%` : `#${id}`;
    const text = `\u2068${label}\u2069 ${word}`;
    const wide = pen.measureText(text).width + 2 * margin;
    const left = Math.max(Math.min(x1 - unit, width - wide), 0);
    const tops = [y1 - tall, y1, y2 - tall].map((top) => Math.min(Math.max(top, 0), height - tall));
    const covers = (top) => tags.some((t) => left < t.left + t.wide && t.left < left + wide && Math.abs(top - t.top) < tall);
    tags.unshift({ text, wide, left, rgb, top: tops.find((top) => !covers(top)) ?? tops[0] });
  }
  for (const { text, wide, left, top, rgb } of tags) {
    pen.fillStyle = `rgb(${rgb})`;
    pen.fillRect(left, top, wide, tall);
    pen.fillStyle = "#101010";
    pen.fillText(text, left + margin, top + tall * 0.55);
  }
}

function draw({ section, frame, picture }) {
  if (!frame) return;
  const canvas = section.querySelector("canvas");
  // As many pixels as the screen shows, so that labels are sharp and of one size whatever the camera's.
  const shown = Math.min(section.clientWidth, (0.72 * innerHeight * picture.width) / picture.height);
  canvas.width = Math.max(shown * devicePixelRatio, 1);
  canvas.height = (canvas.width * picture.height) / picture.width;
  const pen = canvas.getContext("2d");
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  const current = section.dataset.state !== "disconnected";
  const lowest = frame.tracked ? 0 : slider.valueAsNumber; // a track lasts through doubtful frames
  const kept = frame.detections.filter(({ confidence }) => current && confidence >= lowest);
  drawDetections(pen, kept, canvas.width / frame.size[0], devicePixelRatio);
  const counts = new Map();
  for (const { label, rgb } of kept) {
    counts.set(label, { rgb: frame.tracked ? GREY : rgb, count: (counts.get(label)?.count ?? 0) + 1 });
  }
  const sorted = [...counts].sort(([a], [b]) => a.localeCompare(b));
  const chips = sorted.map(([label, { rgb, count }]) => element("li", `${label} ${count}`, `rgb(${rgb})`));
  section.querySelector(".counts").replaceChildren(...chips);
}

function redraw() {
  document.querySelector("output").value = `${Math.round(100 * slider.value)}%`;
  const frames = views.map(({ frame }) => frame).filter(Boolean);
  document.body.classList.toggle("tracked", frames.length > 0 && frames.every(({ tracked }) => tracked));
  views.forEach(draw);
}

async function update(view, source) {
  const figures = [`${source.fps.toFixed(1)} FPS`, `${Math.round(1000 * source.latency)} ms latency`];
  if (source.live) figures.push(`${source.dropped} dropped`);
  const texts = {
    h2: source.name,
    ".state": source.state,
    ".problem": source.problem,
    ".figures": source.state === "connected" ? figures.join(" · ") : "",
  };
  for (const [selector, text] of Object.entries(texts)) {
    const target = view.section.querySelector(selector);
    if (target.textContent !== text) target.textContent = text;
  }
  view.section.dataset.state = source.state;
  if (source.frame) {
    const picture = Object.assign(new Image(), { src: `data:image/jpeg;base64,${source.frame.jpeg}` });
    await picture.decode();
    Object.assign(view, { frame: source.frame, picture });
  }
}

async function poll() {
  const seen = new URLSearchParams(views.filter(({ frame }) => frame).map(({ frame }) => ["seen", frame.id]));
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`state?${seen}`, { headers, signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(await response.text());
  const state = await response.json();
  if (views.length !== state.sources.length) {
    const template = document.querySelector("template").content.firstElementChild;
    views = state.sources.map(() => ({ section: template.cloneNode(true) }));
    document.querySelector("main").replaceChildren(...views.map(({ section }) => section));
  }
  document.querySelector("#model").textContent = state.model;
  slider.min = Math.floor(100 * state.lowest) / 100;
  if (!moved) slider.value = state.conf;
  await Promise.all(views.map((view, index) => update(view, state.sources[index])));
  redraw();
  return state.warnings.join(" ");
}

async function watch() {
  for (;;) {
    await new Promise(requestAnimationFrame); // never comes in a hidden tab
    const began = performance.now();
    let [message, offline] = ["", false];
    try {
      message = await poll();
    } catch (error) {
      [message, offline] = [`No answer from detrt; trying again. (${error.message})`, true];
    }
    document.querySelector("#alert").textContent = message;
    document.body.classList.toggle("offline", offline);
    await new Promise((resume) => setTimeout(resume, offline ? 1000 : began + PERIOD - performance.now()));
  }
}

slider.addEventListener("input", () => {
  moved = true;
  redraw();
});
watch();
