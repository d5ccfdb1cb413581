#include "launcher/observe/report.h"

#include <algorithm>
#include <array>

#include "dtrain/config/document.h"
#include "dtrain/text.h"
#include "launcher/observe/chart.h"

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
th { white-space: nowrap; }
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

constexpr std::array<std::pair<const char*, const char*>, 9> kCharts{
    {{"train/loss", "Training loss"},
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

/// The mean over the folds of a figure's last point.
std::optional<RunHistory::Point> last_of(const RunHistory& run, const std::string& figure) {
  const auto found = run.curves.find(figure);
  if (found == run.curves.end()) return std::nullopt;
  RunHistory::Point mean{0, 0};
  for (const auto& [fold, points] : found->second) {
    mean.step = std::max(mean.step, points.back().step);
    mean.value += points.back().value / static_cast<double>(found->second.size());
  }
  return mean;
}

std::string overview(const std::vector<RunHistory>& runs) {
  std::string html = "<table>" + row_of("th", {"Run", "State", "Ranks", "Steps", "Accuracy", "Time",
                                               "Restarts", "Goodput"});
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const RunHistory& run = runs[index];
    const auto loss = last_of(run, "train/loss");
    const auto accuracy = last_of(run, "test/accuracy");
    double seconds = 0;
    for (const RunHistory::Attempt& attempt : run.attempts)
      seconds += attempt.ended - attempt.began;
    html += row_of(
        "td", {strf(R"(<span style="color:{}">&#9632;</span> {})", series_colour(index),
                    escape_html(run.name)),
               marked(run.state),
               run.attempts.empty() ? "" : std::to_string(run.attempts.back().world_size),
               loss ? strf("{:.0f}", loss->step) : "",
               accuracy ? strf("{:.2f}%", 100 * accuracy->value) : "",
               run.attempts.empty() ? "" : format_seconds(seconds), std::to_string(run.restarts),
               run.goodput ? strf("{:.0f}%", 100 * *run.goodput) : ""});
  }
  return html + "</table>\n";
}

std::string charts(const std::vector<RunHistory>& runs) {
  std::string html = R"(<div class="charts">)";
  for (const auto& [figure, title] : kCharts) {
    std::vector<Series> lines;
    for (std::size_t index = 0; index < runs.size(); ++index) {
      const auto found = runs[index].curves.find(figure);
      if (found == runs[index].curves.end()) continue;
      for (const auto& [fold, points] : found->second)
        lines.push_back({fold == 0 ? runs[index].name : strf("{}, fold {}", runs[index].name, fold),
                         index, points});
    }
    html += line_chart(title, lines);
  }
  return html + "</div>\n";
}

// A report gets passed around, and `launch.env` may hold tokens.
std::string without_launch_options(const std::string& yaml) {
  config::Node root = config::parse_yaml(yaml).root;
  std::erase_if(root.items, [](const config::Node& section) { return section.key == "launch"; });
  return config::write_yaml(root);
}

std::string story(const RunHistory& run) {
  std::string html = strf("<h2>{}</h2>\n", escape_html(run.name));
  if (!run.root_cause.empty())
    html += strf(R"(<p><b class="failed">Root cause:</b> {}</p>)", escape_html(run.root_cause));
  if (!run.root_cause_quote.empty())
    html += strf("<pre>{}</pre>\n", escape_html(join(run.root_cause_quote, "\n")));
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
  if (run.config.empty()) return html;
  return html + strf("<details><summary>Config</summary><pre>{}</pre></details>\n",
                     escape_html(without_launch_options(run.config)));
}

}  // namespace

std::string render_report(const std::vector<RunHistory>& runs) {
  std::string html = std::string(kHead) + overview(runs) + charts(runs);
  for (const RunHistory& run : runs) html += story(run);
  return html + "</html>\n";
}

}  // namespace dtrain::launch
