const SECONDS_BETWEEN_UPDATES = 2;
const HELD_OUT_DETAIL = /-(truncated_ratio|response_len|reward_failures|pass@\d+)$|-(reward|source)\//;
const TRAINING_PLOTS = [
  ["pass@1", "passrate/pass@1"],
  ["Share of groups with no signal", "rollout/zero_std/ratio"],
  ["KL to the starting model", "train/kl_loss"],
  ["KL in the reward", "rollout/kl"],
  ["KL to the teacher", "train/opd_reverse_kl"],
  ["KL within a step", "train/ppo_kl"],
  ["Reply length", "rollout/response_len/mean"],
  ["Sampler against trainer", "train/train_rollout_logprob_abs_diff"],
  ["Entropy", "train/entropy_loss"],
  ["Loss", "train/loss"],
  ["Value loss", "train/value_loss"],
  ["Gradient norm", "train/grad_norm"],
];
const PHASES = [
  ["sampling", "perf/rollout_time"],
  ["rewards", "perf/reward_time"],
  ["scoring", "perf/log_probs_time"],
  ["training", "perf/actor_train_time"],
  ["critic", "perf/critic_train_time"],
];
const chosenPlots = [];
let { runs, version } = JSON.parse(document.getElementById("data").textContent);

const metricsOf = (some) => [...new Set(some.flatMap((run) => Object.keys(run.series)))].sort();
const matching = (pattern, some = runs) => metricsOf(some).filter((name) => pattern.test(name));
const heldOutScores = () => matching(/^eval\//).filter((name) => !HELD_OUT_DETAIL.test(name));

function pointsOf(run, metric) {
  const points = Object.hasOwn(run.series, metric) ? run.series[metric] : [];
  const keep = metric.startsWith("eval/") ? 0 : Number(document.getElementById("smoothing").value);
  return smoothed(points, keep);
}

// A plot is a title, a note and lines. This one has a line for each run.
function acrossRuns([title, metric]) {
  const lines = runs.map((run, n) => ({ label: run.name, colour: colour(n), points: pointsOf(run, metric) }));
  return [title, title === metric ? "" : metric, lines];
}

// This one has a line for each pair of a label and a metric.
function withinRun(title, run, pairs) {
  return [title, run.name, pairs.map(([label, metric], n) => ({ label, colour: colour(n), points: pointsOf(run, metric) }))];
}

// One plot for each of the rewards' numbers, with a line for each data source.
function bySource(run) {
  const plots = new Map();
  for (const metric of metricsOf([run])) {
    const [, set, source, number] = /^(?:eval\/([^/]+)-)?source\/([^/]+)\/(reward(?:\/.*)?|pass@1)$/.exec(metric) ?? [];
    if (source !== undefined) {
      const title = `${set === undefined ? "" : `Held-out ${set}: `}${number}, by data source`;
      plots.set(title, [...(plots.get(title) ?? []), [source, metric]]);
    }
  }
  return [...plots].map(([title, pairs]) => withinRun(title, run, pairs));
}

function droppedGroups(run) {
  const pairs = matching(/^rollout\/dynamic_filter\//, [run]).map((metric) => [metric.split("/drop_").at(-1), metric]);
  return withinRun("Groups that the filter dropped", run, pairs);
}

function drawPlots() {
  const plots = [
    ...[...chosenPlots, ["Reward", "rollout/raw_reward"]].map(acrossRuns),
    ...heldOutScores().map((name) => acrossRuns(["Held-out", name])),
    ...matching(/^reward\//).map((name) => acrossRuns(["Part of the reward", name])),
    ...matching(/^eval\/[^/]+-reward\//).map((name) => acrossRuns(["Part of the held-out reward", name])),
    ...runs.flatMap(bySource),
    ...TRAINING_PLOTS.map(acrossRuns),
    ...runs.map(droppedGroups),
    ...runs.map((run) => withinRun("Seconds for each phase", run, PHASES)),
  ];
  const figures = plots.flatMap(([title, note, lines]) => {
    const drawn = lines.filter((line) => line.points.length > 0);
    return drawn.length > 0 ? [plot(title, note, drawn)] : [];
  });
  document.getElementById("plots").replaceChildren(...figures);
}

function summaryTable() {
  const ends = (points) => (points.length > 1 ? [points[0], points.at(-1)] : points);
  const span = (points = []) => ends(points).map((point) => brief(point[1])).join(" → ");
  const times = (run) => run.series["perf/step_time"] ?? [];
  const differs = (name) => new Set(runs.map((run) => run.options[name]).filter(Boolean)).size > 1;
  const options = [...new Set(runs.flatMap((run) => Object.keys(run.options)))];
  const scores = [/^rollout\/raw_reward$/, /^reward\/[^/]+$/, /^score\//].flatMap((pattern) => matching(pattern));
  scores.push(...heldOutScores());
  const progress = [
    ["steps", (run) => String(times(run).at(-1)?.[0] ?? 0)],
    ["minutes in steps", (run) => brief(times(run).reduce((sum, point) => sum + point[1], 0) / 60)],
  ];
  const rows = [
    ...(runs.every((run) => run.series["score/rows"]) ? [] : progress),
    ...scores.map((name) => [name, (run) => span(run.series[name])]),
    ...options
      .filter((name) => name === "algorithm" || differs(name))
      .map((name) => [`--${name.replaceAll("_", "-")}`, (run) => run.options[name] ?? ""]),
  ];
  const names = runs.map((run, index) => make("th", {}, swatch(colour(index)), run.name));
  const body = rows.map(([label, cell]) =>
    make("tr", {}, make("th", {}, label), ...runs.map((run) => make("td", {}, cell(run)))),
  );
  return make("table", {}, make("thead", {}, make("tr", {}, make("th"), ...names)), make("tbody", {}, ...body));
}

const metricChoice = document.getElementById("metric");
const browsers = runs.map((_, index) => replyBrowser(index));

function drawAll() {
  fillChoices(metricChoice, ["", ...metricsOf(runs)]);
  document.getElementById("summary").replaceChildren(summaryTable());
  drawPlots();
  browsers.forEach((browser, index) => browser.update(runs[index]));
}

async function keepFollowing() {
  const status = document.getElementById("following");
  try {
    const answer = await fetch(`data?version=${version}`);
    if (answer.status === 200) {
      ({ runs, version } = await answer.json());
      drawAll();
    }
    status.textContent = answer.ok ? "Following the runs." : `Not up to date: ${await answer.text()}`;
  } catch {
    status.textContent = "Not up to date: inphase report has ended, or cannot be reached.";
  }
  setTimeout(keepFollowing, 1000 * SECONDS_BETWEEN_UPDATES);
}

metricChoice.onchange = () => {
  if (metricChoice.value) {
    chosenPlots.unshift([metricChoice.value, metricChoice.value]);
    drawPlots();
  }
};
document.getElementById("smoothing").oninput = drawPlots;
document.getElementById("replies").append(...browsers.map((browser) => browser.element));
drawAll();
if (version !== null) {
  keepFollowing();
}
