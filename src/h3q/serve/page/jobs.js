// The queue and the gallery. Cards are updated in place, so that the focus and a playing clip are left alone.

import { contentUrl, createJob, deleteJob } from "./api.js";
import { continueJob, editJob } from "./compose.js";
import { act, announce, element, fromTemplate, setText, showText } from "./dom.js";
import { excerpt } from "./prompts.js";

const PHASES = {
  downloading: "Downloading the model",
  "text encoder": "Reading the prompt",
  conditioning: "Reading the inputs",
  loading: "Loading the model",
  upscaling: "Upscaling",
  decoding: "Decoding",
};

// Each takes a card's {job, index}: the index is that of its clip within the job.
const ACTIONS = {
  cancel: ({ job }) => deleteJob(job).then(() => announce("The job is cancelled.")),
  delete: ({ job }) => confirm(`Delete ${job.seeds.length > 1 ? "all the clips of this job" : "this clip"}?`) && deleteJob(job),
  repeat: ({ job }) => createJob({ ...job.options, prompt: job.prompt, seed: -1 }).then(() => announce("It is queued again.")),
  continue: ({ job, index }) => continueJob(job, index),
  edit: ({ job, index }) => editJob(job, job.options.seed[index]),
};

export function showQueue(jobs) {
  showCards("queue", jobs.map((job) => ({ job, index: 0 })), "queued-template", fillQueued);
}

export function showGallery(jobs) {
  const clips = jobs.flatMap((job) => (job.error ? [{ job, index: 0 }] : job.seeds.map((_, index) => ({ job, index }))));
  showCards("gallery", clips, "finished-template", fillFinished);
}

/** Make the cards' buttons work. `onChanged` is called after each. */
export function startCards(onChanged) {
  document.querySelector(".results").onclick = (event) => {
    const button = event.target.closest("[data-action]");
    if (!button) return;
    const card = button.closest(".panel");
    act(button, card.querySelector(".error"), async () => {
      await ACTIONS[button.dataset.action](card.entry);
      await onChanged();
    });
  };
}

function showCards(listId, entries, template, fill) {
  const list = document.getElementById(listId);
  const keyOf = ({ job, index }) => `${job.id}/${index}`;
  const wanted = new Set(entries.map(keyOf));
  const cards = new Map([...list.children].map((card) => [keyOf(card.entry), card]));
  for (const [key, card] of cards) {
    if (wanted.has(key)) continue;
    if (card.contains(document.activeElement)) document.getElementById(`${listId}-title`).focus({ preventScroll: true });
    card.remove();
  }
  entries.forEach((entry, position) => {
    const card = cards.get(keyOf(entry)) ?? fromTemplate(template);
    card.entry = entry;
    card.dataset.status = entry.job.status;
    setText(card.querySelector(".excerpt"), excerpt(entry.job.prompt));
    fill(card, entry);
    if (list.children[position] !== card) list.insertBefore(card, list.children[position]);
  });
}

function fillQueued(card, { job }) {
  card.querySelector("progress").value = job.progress;
  setText(card.querySelector(".state"), [stateOf(job), timeLeft(job.eta_seconds)].filter(Boolean).join(" · "));
  const image = card.querySelector("img");
  if (job.preview_url && image.getAttribute("src") !== job.preview_url) {
    image.onload = () => (image.hidden = false);
    image.onerror = () => (image.hidden = true);
    image.src = job.preview_url;
  }
}

function stateOf(job) {
  if (job.status === "queued") return job.queue_position > 1 ? `Number ${job.queue_position} in line` : "Next";
  if (job.phase === "denoising") return `Step ${Math.min(job.completed_steps + 1, job.total_steps)} of ${job.total_steps}`;
  return PHASES[job.phase] ?? "Starting";
}

function timeLeft(seconds) {
  if (seconds === null) return "";
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s left`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min left`;
  return `${(seconds / 3600).toFixed(1)} h left`;
}

function fillFinished(card, { job, index }) {
  if (card.filledFor === job.url) return; // it changes only when a server with a key restarts
  card.filledFor = job.url;
  const video = card.querySelector("video");
  const download = card.querySelector("a");
  const isAudio = /\.(wav|flac)$/.test(job.file_name);
  const facts = [job.size.replace("x", "×"), `${Number(job.seconds).toFixed(1)} s`, `seed ${job.options.seed[index]}`];
  const notes = job.notes.length === 1 ? "1 note" : `${job.notes.length} notes`;
  setText(card.querySelector(".facts"), facts.join(" · "));
  setText(card.querySelector("summary"), job.notes.length ? `Prompt and ${notes}` : "Prompt");
  setText(card.querySelector(".whole-prompt"), job.prompt);
  card.querySelector(".notes").replaceChildren(...job.notes.map((note) => element("li", note)));
  showText(card.querySelector(".failure"), job.error && `Failed: ${job.error.message}`);
  video.hidden = download.hidden = !job.url;
  card.querySelector('[data-action="continue"]').hidden = !job.url || isAudio;
  if (!job.url) return;

  video.setAttribute("aria-label", excerpt(job.prompt).slice(0, 80));
  video.src = download.href = contentUrl(job, index);
  if (index > 0) video.preload = "metadata";
  else if (!isAudio) video.poster = contentUrl(job, "thumbnail");
}
