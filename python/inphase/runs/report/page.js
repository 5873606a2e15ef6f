const RUNS = JSON.parse(document.getElementById("data").textContent);
const METRICS = [...new Set(RUNS.flatMap((run) => Object.keys(run.series)))].sort();

const HELD_OUT_DETAIL = /-(truncated_ratio|response_len|reward_failures|pass@\d+)$/;
const HELD_OUT = METRICS.filter((name) => name.startsWith("eval/") && !HELD_OUT_DETAIL.test(name));
const USUAL_PLOTS = [
  ["Reward", "rollout/raw_reward"],
  ...HELD_OUT.map((name) => ["Held-out", name]),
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

function pointsOf(run, metric) {
  const points = Object.hasOwn(run.series, metric) ? run.series[metric] : [];
  const keep = metric.startsWith("eval/") ? 0 : Number(document.getElementById("smoothing").value);
  return smoothed(points, keep);
}

function drawPlots() {
  const plots = [...chosenPlots, ...USUAL_PLOTS].map(([title, metric]) => {
    const lines = RUNS.map((run, n) => ({ label: run.name, colour: colour(n), points: pointsOf(run, metric) }));
    return [title, title === metric ? "" : metric, lines];
  });
  for (const run of RUNS) {
    const lines = PHASES.map(([label, metric], n) => ({ label, colour: colour(n), points: pointsOf(run, metric) }));
    plots.push(["Seconds for each phase", run.name, lines]);
  }
  const figures = plots.flatMap(([title, note, lines]) => {
    const drawn = lines.filter((line) => line.points.length > 0);
    return drawn.length > 0 ? [plot(title, note, drawn)] : [];
  });
  document.getElementById("plots").replaceChildren(...figures);
}

function summaryTable() {
  const span = (points) => (points ? `${brief(points[0][1])} → ${brief(points.at(-1)[1])}` : "");
  const times = (run) => run.series["perf/step_time"] ?? [];
  const differs = (name) => new Set(RUNS.map((run) => run.options[name]).filter(Boolean)).size > 1;
  const options = [...new Set(RUNS.flatMap((run) => Object.keys(run.options)))];
  const rows = [
    ["steps", (run) => String(times(run).at(-1)?.[0] ?? 0)],
    ["minutes in steps", (run) => brief(times(run).reduce((sum, point) => sum + point[1], 0) / 60)],
    ...["rollout/raw_reward", ...HELD_OUT]
      .filter((name) => METRICS.includes(name))
      .map((name) => [name, (run) => span(run.series[name])]),
    ...options
      .filter((name) => name === "algorithm" || differs(name))
      .map((name) => [`--${name.replaceAll("_", "-")}`, (run) => run.options[name] ?? ""]),
  ];
  const names = RUNS.map((run, index) => make("th", {}, swatch(colour(index)), run.name));
  const body = rows.map(([label, cell]) =>
    make("tr", {}, make("th", {}, label), ...RUNS.map((run) => make("td", {}, cell(run)))),
  );
  return make("table", {}, make("thead", {}, make("tr", {}, make("th"), ...names)), make("tbody", {}, ...body));
}

const metricChoice = document.getElementById("metric");
fillChoices(metricChoice, ["", ...METRICS]);
metricChoice.onchange = () => {
  const metric = METRICS[metricChoice.value - 1];
  if (metric !== undefined) {
    chosenPlots.unshift([metric, metric]);
    drawPlots();
  }
};
document.getElementById("smoothing").oninput = drawPlots;
document.getElementById("summary").append(summaryTable());
document.getElementById("replies").append(...RUNS.map(replyBrowser));
drawPlots();
