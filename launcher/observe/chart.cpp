#include "launcher/observe/chart.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using Point = Curve::Point;

/// Maps values to pixels, between round numbers.
class Axis {
 public:
  Axis(double low, double high, double first_pixel, double last_pixel)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {
    constexpr double kLargest = 1e100;
    low = std::clamp(low, -kLargest, kLargest);
    high = std::clamp(high, -kLargest, kLargest);
    const double span = high - low > std::max(1e-4 * std::abs(high), 1 / kLargest)
                            ? high - low
                            : std::max(std::abs(high), 1e-3);
    const double decade = std::pow(10, std::floor(std::log10(span / 4)));
    const double wanted = span / 4 / decade;
    tick_ = decade * (wanted < 1.5 ? 1 : (wanted < 3.5 ? 2 : (wanted < 7.5 ? 5 : 10)));
    first_ = std::floor(low / tick_);
    count_ = std::max(std::ceil(high / tick_) - first_, 1.0);
  }

  double pixel(double value) const {
    return std::lerp(first_pixel_, last_pixel_, ((value / tick_) - first_) / count_);
  }

  /// A value beyond the axis is drawn at its end.
  double clipped_pixel(double value) const {
    return pixel(std::clamp(value, first_ * tick_, (first_ + count_) * tick_));
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= count_; ++i) values.push_back((first_ + i) * tick_);
    return values;
  }

 private:
  double first_pixel_;
  double last_pixel_;
  double tick_;
  double first_;
  double count_;
};

std::string label_at(double x, double y, std::string_view anchor, const std::string& text) {
  return strf(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, text);
}

/// The range of the values, less the few that lie so far out that the rest would be a flat line.
std::pair<double, double> usual_range(const std::vector<Point>& points) {
  constexpr double kFarOut = 10;
  std::vector<double> values;
  std::ranges::transform(points, std::back_inserter(values), &Point::y);
  std::ranges::sort(values);
  const std::size_t few = values.size() < 8 ? 0 : std::max<std::size_t>(values.size() / 20, 1);
  const double low = values[few];
  const double high = values[values.size() - 1 - few];
  const double reach = kFarOut * (high > low ? high - low : std::abs(high));
  if (reach == 0) return {values.front(), values.back()};
  return {*std::ranges::lower_bound(values, low - reach),
          *std::prev(std::ranges::upper_bound(values, high + reach))};
}

std::string draw(const Series& line, Over over, const Axis& across, const Axis& up) {
  constexpr std::size_t kMostDots = 40;
  std::string path;
  std::string dots;
  for (const auto& [x, y] : line.points) {
    path += strf("{:.1f},{:.1f} ", across.pixel(x), up.clipped_pixel(y));
    const bool is_clipped = std::abs(up.pixel(y) - up.clipped_pixel(y)) > 1;
    if (line.points.size() > kMostDots && !is_clipped) continue;
    dots +=
        strf(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>{}: {:.5g} at {}</title></circle>)",
             across.pixel(x), up.clipped_pixel(y), escape_html(line.label), y,
             over == Over::kSteps ? strf("step {:.0f}", x) : format_seconds(x));
  }
  return strf(R"(<g style="color:{}"><polyline points="{}"><title>{}</title></polyline>{}</g>)",
              series_colour(line.colour), path, escape_html(line.label), dots);
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  std::vector<std::string> lines = split(text, '\n');
  std::ranges::transform(lines, lines.begin(), printable);
  for (const char c : join(lines, "\n")) {
    escaped += contains("&<>\"'", {&c, 1}) ? strf("&#{};", int{c}) : std::string(1, c);
  }
  return escaped;
}

std::string series_colour(std::size_t index) {
  // Okabe and Ito's palette, which colour-blind readers can tell apart.
  constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                "#e69f00", "#56b4e9", "#888888"};
  return kColours.at(index % kColours.size());
}

std::string line_chart(const std::string& title, Over over, const std::vector<Series>& lines) {
  std::vector<Point> all;
  for (const Series& line : lines) all.insert(all.end(), line.points.begin(), line.points.end());
  if (all.empty()) return "";
  const auto [lowest, highest] = usual_range(all);
  const auto [least, most] = std::ranges::minmax(all, {}, &Point::y);
  const double beyond = most.y > highest ? most.y : least.y;
  const std::string note = beyond > highest || beyond < lowest
                               ? strf(" <small>(cut off: reaches {:.3g})</small>", beyond)
                               : "";
  const Axis across(0, std::max(std::ranges::max(all, {}, &Point::x).x, 4.0), 56, 460);
  // A steady rate would look wild on an axis that spans only its jitter.
  const Axis up(over == Over::kSeconds ? std::min(lowest, 0.0) : lowest, highest, 200, 10);

  std::string svg = strf(
      R"(<figure><figcaption>{0}{1}</figcaption><svg viewBox="0 0 480 240" role="img" aria-label="{0}">)",
      escape_html(title), note);
  for (const double tick : up.ticks()) {
    svg += strf(R"(<path class="grid" d="M56 {:.1f}H460"/>)", up.pixel(tick)) +
           label_at(50, up.pixel(tick) + 4, "end", strf("{:g}", tick));
  }
  for (const double tick : across.ticks())
    svg += label_at(across.pixel(tick), 217, "middle", strf("{:g}", tick));
  svg += label_at(258, 235, "middle", over == Over::kSteps ? "step" : "seconds");
  for (const Series& line : lines) svg += draw(line, over, across, up);
  return svg + "</svg></figure>\n";
}

std::string timeline(const std::vector<RunHistory::Attempt>& attempts) {
  if (attempts.empty()) return "";
  const double origin = attempts.front().began;
  const Axis time(0, attempts.back().ended - origin, 20, 960);
  std::string svg =
      R"(<svg class="timeline" viewBox="0 0 990 62" role="img" aria-label="Attempts over time">)";
  for (const double tick : time.ticks())
    svg += label_at(time.pixel(tick), 56, "middle", strf("{:g} s", tick));
  for (const RunHistory::Attempt& attempt : attempts) {
    const double left = time.pixel(attempt.began - origin);
    const double right = std::max(time.pixel(attempt.ended - origin), left + 1);
    const std::string about = strf("<title>attempt {}: {} {}</title>", attempt.number,
                                   escape_html(attempt.outcome), escape_html(attempt.failure));
    svg += strf(R"(<rect x="{:.1f}" y="14" width="{:.1f}" height="22">{}</rect>)", left,
                right - left, about);
    if (attempt.outcome == "failed")
      svg += strf(R"(<path class="failure" d="M{:.1f} 6v34">{}</path>)", right, about);
  }
  return svg + "</svg>\n";
}

}  // namespace dtrain::launch
