#include "dtrain/data/description.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "dtrain/formats/array.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

constexpr int kDescriptionVersion = 1;

// The sums are in a plain loop, so that they do not depend on the cores that a rank has.
void measure_each(std::vector<Column>& columns, const at::Tensor& stored) {
  const at::Tensor table = stored.to(at::kDouble).reshape({stored.size(0), std::ssize(columns)});
  const auto rows = table.accessor<double, 2>();
  for (std::int64_t index = 0; Column& column : columns) {
    double count = 0;
    double mean = 0;
    double squares = 0;
    for (std::int64_t row = 0; row < rows.size(0) && !column.is_categorical; ++row) {
      const double value = rows[row][index];
      if (std::isnan(value)) continue;
      const double distance = value - mean;
      mean += distance / ++count;
      squares += distance * (value - mean);
    }
    column.mean = mean;
    column.deviation = squares > 0 ? std::sqrt(squares / count) : 1;
    ++index;
  }
}

std::function<at::Tensor(const at::Tensor&)> encoder_of(const std::vector<Column>& columns) {
  // For each result: its column, and then its category or its mean and deviation.
  std::vector<double> plan;
  for (double index = 0; const Column& column : columns) {
    if (!column.is_categorical) plan.insert(plan.end(), {index, -1, column.mean, column.deviation});
    for (std::size_t code = 0; code < column.categories.size(); ++code)
      plan.insert(plan.end(), {index, static_cast<double>(code), 0, 1});
    ++index;
  }
  const std::vector<at::Tensor> parts = at::tensor(plan, at::kDouble).view({-1, 4}).unbind(1);
  return [source = parts[0].to(at::kLong), code = parts[1], mean = parts[2], deviation = parts[3],
          width = std::ssize(columns)](const at::Tensor& stored) {
    const at::Tensor x =
        stored.to(at::kDouble).reshape({stored.size(0), width}).index_select(1, source);
    return at::where(code.ge(0), x.eq(code), ((x - mean) / deviation).nan_to_num(0)).to(at::kFloat);
  };
}

Json columns_to_json(const std::vector<Column>& columns) {
  Json all = Json::array();
  for (const Column& column : columns) {
    all.push_back(
        column.is_categorical
            ? Json{{"name", column.name}, {"categories", column.categories}}
            : Json{{"name", column.name}, {"mean", column.mean}, {"std", column.deviation}});
  }
  return all;
}

std::vector<Column> columns_from_json(const Json& all) {
  std::vector<Column> columns;
  for (const Json& one : all) {
    Column& column = columns.emplace_back();
    one.at("name").get_to(column.name);
    column.is_categorical = one.contains("categories");
    if (column.is_categorical) {
      one.at("categories").get_to(column.categories);
    } else {
      one.at("mean").get_to(column.mean);
      one.at("std").get_to(column.deviation);
    }
  }
  return columns;
}

}  // namespace

void measure_columns(DataDescription& description, const Dataset& train) {
  if (!description.columns.empty()) measure_each(description.columns, train.read_all().at(kInputs));
  if (!description.targets.empty()) measure_each(description.targets, train.targets());
}

Dataset standardised(const Dataset& data, const DataDescription& description) {
  const Dataset encoded =
      description.columns.empty() ? data : data.converted(kInputs, encoder_of(description.columns));
  return description.targets.empty() ? encoded
                                     : encoded.converted(kTargets, encoder_of(description.targets));
}

std::string write_description(const DataDescription& description, const Config& config) {
  const Json transform{
      {"resize", config.data.resize}, {"mean", config.data.mean}, {"std", config.data.std}};
  return to_text({{"format_version", kDescriptionVersion},
                  {"sample_shape", description.sample_shape},
                  {"input_type", description.input_type},
                  {"transform", transform},
                  {"columns", columns_to_json(description.columns)},
                  {"outputs", description.outputs},
                  {"class_names", description.class_names},
                  {"targets", columns_to_json(description.targets)},
                  {"fingerprint", description.fingerprint}},
                 2) +
         '\n';
}

DataDescription parse_description(const std::string& text, const fs::path& file) try {
  const Json all = parse_shallow(text);
  if (const Json& version = all.at("format_version"); version > kDescriptionVersion) {
    formats::refuse(file,
                    strf("has format version {}, and this dtrain knows up to {}; upgrade dtrain",
                         to_text(version), kDescriptionVersion));
  }
  DataDescription description{.columns = columns_from_json(all.at("columns")),
                              .targets = columns_from_json(all.at("targets"))};
  all.at("sample_shape").get_to(description.sample_shape);
  all.at("input_type").get_to(description.input_type);
  all.at("outputs").get_to(description.outputs);
  all.at("class_names").get_to(description.class_names);
  all.at("fingerprint").get_to(description.fingerprint);
  return description;
} catch (const Json::exception&) {
  formats::refuse(file, "is damaged; remove it, and the run's own data is read in its place");
}

}  // namespace dtrain::detail
