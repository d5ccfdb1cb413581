#include "launcher/observe/report.h"

#include <algorithm>
#include <array>
#include <set>

#include "dtrain/text.h"
#include "launcher/observe/chart.h"
#include "launcher/observe/secrets.h"

namespace dtrain::launch {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>dtrain report</title>
<style>
:root { color-scheme: light dark; --faint: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; }
h2 { margin-top: 1.8em; font-size: 1.2em; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3em 1em .3em 0; border-bottom: 1px solid var(--faint); vertical-align: top; }
th { white-space: nowrap; } .wide { overflow-x: auto; overflow-wrap: break-word; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1.2em 2em; margin-top: 1.5em; }
figure { margin: 0; } figcaption { font-weight: 600; }
svg text { font-size: 11px; fill: currentColor; opacity: .75; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; } circle { fill: currentColor; }
.grid { stroke: var(--faint); } .timeline rect { fill: #0072b2; opacity: .75; } .failure { stroke: #d03020; stroke-width: 3; }
.succeeded, .running { color: #12934f; } .failed, .died { color: #d03020; } .stopped { color: #b87800; }
pre { background: #8881; padding: .8em; white-space: pre-wrap; }
</style>
<h1>dtrain report</h1>
)";

// These figures come first, and have titles. Any other goes by its name.
constexpr std::array<std::pair<const char*, const char*>, 11> kTitles{
    {{"train/loss", "Training loss"},
     {"validation/accuracy", "Validation accuracy"},
     {"validation/loss", "Validation loss"},
     {"test/accuracy", "Test accuracy"},
     {"test/loss", "Test loss"},
     {"train/samples_per_second", "Samples per second"},
     {"train/lr", "Learning rate"},
     {"test/top_k", "Top-k accuracy"},
     {"test/precision", "Precision"},
     {"test/recall", "Recall"},
     {"test/f1", "F1"}}};

std::string row_of(std::string_view tag, const std::vector<std::string>& html_cells) {
  std::string row = "<tr>";
  for (const std::string& cell : html_cells) row += strf("<{0}>{1}</{0}>", tag, cell);
  return row + "</tr>\n";
}

std::string marked(const std::string& state) {
  return strf(R"(<span class="{0}">{0}</span>)", escape_html(state));
}

std::string name_with_colour(const RunHistory& run, std::size_t index) {
  return strf(R"(<span style="color:{}">&#9632;</span>&nbsp;{})", series_colour(index),
              escape_html(run.name));
}

/// A figure's last value: the mean over the folds, or that of the last training.
std::optional<double> last_of(const RunHistory& run, const std::string& figure) {
  const auto found = run.curves.find(figure);
  if (found == run.curves.end()) return std::nullopt;
  if (!run.training_names.empty()) return found->second.rbegin()->second.last().y;
  double mean = 0;
  for (const auto& [fold, curve] : found->second)
    mean += curve.last().y / static_cast<double>(found->second.size());
  return mean;
}

std::string differences(const std::vector<RunHistory>& runs) {
  std::vector<RunSettings> settings;
  std::ranges::transform(runs, std::back_inserter(settings), &RunHistory::settings);
  const std::vector<Difference> found = find_differences(settings);
  if (found.empty()) return "";
  std::vector<std::string> cells{"Run"};
  for (const Difference& difference : found) cells.push_back(escape_html(difference.setting));
  std::string html =
      R"(<h2>Settings that differ</h2><div class="wide"><table>)" + row_of("th", cells);
  for (std::size_t index = 0; index < runs.size(); ++index) {
    cells = {name_with_colour(runs[index], index)};
    for (const Difference& difference : found)
      cells.push_back(escape_html(difference.values[index]));
    html += row_of("td", cells);
  }
  return html + "</table></div>\n";
}

/// The figures to draw, each with its title.
std::vector<std::pair<std::string, std::string>> figures_of(const std::vector<RunHistory>& runs) {
  std::set<std::string> others;
  for (const RunHistory& run : runs) {
    for (const auto& [figure, folds] : run.curves) {
      // From the built-in worker these two say nothing that the others do not.
      const bool is_dull = !run.settings.config.empty() &&
                           (figure == "train/running_loss" || figure == "test/samples");
      if (!is_dull) others.insert(figure);
    }
  }
  std::vector<std::pair<std::string, std::string>> figures(kTitles.begin(), kTitles.end());
  for (const auto& titled : kTitles) others.erase(titled.first);
  for (const std::string& figure : others) figures.emplace_back(figure, figure);
  return figures;
}

/// The first few figures that any run has. Rates and sizes say little about a result.
std::vector<std::pair<std::string, std::string>> headline_figures(
    const std::vector<RunHistory>& runs) {
  constexpr std::size_t kMost = 4;
  auto figures = figures_of(runs);
  std::erase_if(figures, [&](const auto& figure) {
    return std::ranges::none_of(runs,
                                [&](const auto& run) { return run.curves.contains(figure.first); });
  });
  std::ranges::stable_partition(figures, [](const auto& figure) {
    return !figure.first.starts_with("train/") || figure.first == "train/loss";
  });
  figures.resize(std::min(figures.size(), kMost));
  return figures;
}

std::string shown_figure(const RunHistory& run, const std::string& figure) {
  const auto value = last_of(run, figure);
  if (!value) return "";
  const bool is_share = figure.ends_with("/accuracy") && *value <= 1;
  return is_share ? strf("{:.2f}%", 100 * *value) : strf("{:.4g}", *value);
}

std::string overview(const std::vector<RunHistory>& runs) {
  const auto figures = headline_figures(runs);
  std::vector<std::string> cells{"Run", "State", "Ranks", "Steps"};
  for (const auto& [figure, title] : figures) cells.push_back(escape_html(title));
  cells.insert(cells.end(), {"Time", "Restarts", "Goodput", "Findings"});
  std::string html = R"(<div class="wide"><table>)" + row_of("th", cells);
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const RunHistory& run = runs[index];
    cells = {name_with_colour(run, index), marked(run.state),
             run.attempts.empty() ? "" : std::to_string(run.attempts.back().world_size),
             run.last_step ? std::to_string(*run.last_step) : ""};
    for (const auto& [figure, title] : figures) cells.push_back(shown_figure(run, figure));
    std::vector<std::string> kinds;
    std::ranges::transform(run.findings, std::back_inserter(kinds), &CheckFinding::kind);
    cells.insert(cells.end(), {run.attempts.empty() ? "" : format_seconds(run.seconds()),
                               std::to_string(run.restarts),
                               run.goodput ? strf("{:.0f}%", 100 * *run.goodput) : "",
                               kinds.empty() ? "none"
                                             : strf(R"(<span class="failed">{}</span>)",
                                                    escape_html(join(kinds, ", ")))});
    html += row_of("td", cells);
  }
  return html + "</table></div>\n";
}

std::string name_of_curve(const RunHistory& run, int fold) {
  if (run.training_names.contains(fold))
    return strf("{}, {}", run.name, run.training_names.at(fold));
  return fold == 0 ? run.name : strf("{}, fold {}", run.name, fold);
}

std::string charts(const std::vector<RunHistory>& runs) {
  std::string html = R"(<div class="charts">)";
  for (const auto& [figure, title] : figures_of(runs)) {
    std::vector<Series> lines;
    for (std::size_t index = 0; index < runs.size(); ++index) {
      const auto found = runs[index].curves.find(figure);
      if (found == runs[index].curves.end()) continue;
      for (const auto& [fold, curve] : found->second)
        lines.push_back({name_of_curve(runs[index], fold), index, curve.points()});
    }
    html += line_chart(title, Over::kSteps, lines);
  }
  // A script may count its steps from 0 in each attempt, so only time orders them.
  std::vector<Series> rates;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    for (const auto& [attempt, curve] : runs[index].throughput)
      rates.push_back({strf("{}, attempt {}", runs[index].name, attempt), index, curve.points()});
  }
  return html + line_chart("Steps per second", Over::kSeconds, rates) + "</div>\n";
}

// A report gets passed around, and an earlier release has recorded a rank's last words as they
// were.
RunHistory with_secrets_masked(RunHistory run) {
  const auto mask = [&](std::string& text) { text = masked_message(text, run.settings.secrets); };
  run.settings.config = without_secrets(run.settings.config, run.settings.secrets);
  mask(run.root_cause);
  std::ranges::for_each(run.lost_saves, mask, &LostSave::detail);
  std::ranges::for_each(run.findings, mask, &CheckFinding::message);
  std::ranges::for_each(run.root_cause_quote, mask);
  std::ranges::for_each(run.attempts, mask, &RunHistory::Attempt::failure);
  return run;
}

std::string story(const RunHistory& run) {
  std::string html = strf("<h2>{}</h2>\n", escape_html(run.name));
  if (!run.settings.command.empty())
    html += strf("<p><b>Command:</b> <code>{}</code></p>\n", escape_html(run.settings.command));
  if (!run.parent.empty()) {
    html +=
        strf("<p><b>Forked from</b> {} at step {}</p>\n", escape_html(run.parent), run.forked_at);
  }
  if (run.settings.is_private) html += "<p>Only the run's owner can read its command.</p>\n";
  if (!run.root_cause.empty())
    html += strf(R"(<p><b class="failed">Root cause:</b> {}</p>)", escape_html(run.root_cause));
  if (!run.root_cause_quote.empty())
    html += strf("<pre>{}</pre>\n", escape_html(join(run.root_cause_quote, "\n")));
  if (!run.warning.empty()) html += strf(R"(<p class="failed">{}</p>)", escape_html(run.warning));
  for (const LostSave& lost : run.lost_saves)
    html += strf(R"(<p class="failed">{}</p>)", escape_html(lost.detail));
  for (const CheckFinding& finding : run.findings)
    html += strf(R"(<p><b class="failed">Found</b> {}</p>)", escape_html(describe(finding)));
  html += timeline(run.attempts);
  if (run.attempts.size() > 1) {
    html +=
        "<table>" + row_of("th", {"Attempt", "Began at", "Ranks", "Outcome", "Time lost", "Cause"});
    for (const RunHistory::Attempt& attempt : run.attempts) {
      html += row_of("td", {std::to_string(attempt.number),
                            format_seconds(attempt.began - run.attempts[0].began),
                            std::to_string(attempt.world_size),
                            marked(attempt.outcome.empty() ? run.state : attempt.outcome),
                            attempt.seconds_lost ? strf("{:.2f} s", *attempt.seconds_lost) : "",
                            escape_html(attempt.failure)});
    }
    html += "</table>\n";
  }
  if (run.settings.config.empty()) return html;
  return html + strf("<details><summary>Config</summary><pre>{}</pre></details>\n",
                     escape_html(run.settings.config));
}

}  // namespace

std::string render_report(const std::vector<RunHistory>& runs) {
  std::string html = std::string(kHead) + overview(runs) + differences(runs) + charts(runs);
  for (const RunHistory& run : runs) html += story(with_secrets_masked(run));
  return html + "</html>\n";
}

}  // namespace dtrain::launch
