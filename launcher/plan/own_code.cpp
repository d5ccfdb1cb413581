#include "launcher/plan/own_code.h"

#include <algorithm>
#include <utility>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

// These keep a launch quick in a huge repository. The probe still sees what lies beyond them.
constexpr std::size_t kMostFiles = 64;
constexpr std::size_t kMostBytesOfFile = 256 << 10;

/// What would follow `python` and its own options. Nothing if the target is not Python.
std::vector<std::string> python_arguments(const Job& job) {
  std::vector<std::string> words = job.request.target;
  if (job.kind == Job::Kind::kWorker) return {};
  if (job.options().module) return {"-m", words[0]};
  if (job.kind == Job::Kind::kPython) return words;
  const fs::path program = find_program(words[0], job.machine.environment);
  // A `python` may well be a shell script, as pyenv's is.
  if (!program.filename().native().starts_with("python"))
    return job.runs_python ? std::vector<std::string>{program} : std::vector<std::string>{};
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "-m" && *word != "-c")
    word += (*word == "-X" || *word == "-W") && word + 1 != words.end() ? 2 : 1;
  return {word, words.end()};
}

class Reader {
 public:
  explicit Reader(std::vector<fs::path> search_path) : search_path_(std::move(search_path)) {}

  void add_file(const fs::path& file) {
    std::error_code ignored;
    if (files_.size() < kMostFiles && std::ranges::count(files_, file) == 0 &&
        fs::is_regular_file(file, ignored))
      files_.push_back(file);
  }

  /// `folder` is that of the file which imports it.
  void add_module(const std::string& name, const fs::path& folder) {
    const std::size_t dots = std::min(name.find_first_not_of('.'), name.size());
    fs::path package = folder;
    for (std::size_t level = 1; level < dots; ++level) package = package.parent_path();
    for (fs::path path : dots > 0 ? std::vector{package} : search_path_) {
      for (const std::string& part : split(name.substr(dots), '.')) {
        path /= part;
        add_file(path.native() + ".py");
        if (std::error_code ignored; !fs::is_directory(path, ignored)) break;
        add_file(path / "__init__.py");
      }
    }
  }

  void add_code(std::string_view code, const fs::path& folder) {
    PythonSource one = scan_python(code);
    for (const std::string& name : one.imports) {
      if (!all_.imports.contains(name) || name.starts_with('.'))
        unsought_.emplace_back(name, folder);
    }
    all_.merge(std::move(one));
  }

  /// Reading a file can add more, so the script's own imports are read before theirs.
  PythonSource read_files(const IsEnough& is_enough) {
    for (std::size_t next = 0; !is_enough(all_); ++next) {
      for (const auto& [name, folder] : std::exchange(unsought_, {})) add_module(name, folder);
      if (next == files_.size()) break;
      const fs::path file = files_[next];
      add_code(try_read_file(file, kMostBytesOfFile).value_or(""), file.parent_path());
    }
    return std::move(all_);
  }

 private:
  std::vector<fs::path> search_path_;
  std::vector<fs::path> files_;
  std::vector<std::pair<std::string, fs::path>> unsought_;  ///< Arguments for add_module.
  PythonSource all_;
};

}  // namespace

PythonSource read_own_code(const Job& job, const Environment& environment,
                           const IsEnough& is_enough) {
  const std::vector<std::string> words = python_arguments(job);
  const bool is_file = !words.empty() && !words[0].starts_with('-');
  if (!is_file && words.size() < 2) return {};
  std::error_code ignored;
  fs::path script = is_file ? fs::weakly_canonical(words[0], ignored) : "";
  if (fs::is_directory(script, ignored)) script /= "__main__.py";
  std::vector<fs::path> search_path{is_file ? script.parent_path() : "."};
  for (const std::string& folder : split(value_of(environment, "PYTHONPATH"), ':'))
    search_path.emplace_back(folder);

  Reader reader(std::move(search_path));
  if (is_file) reader.add_file(script);
  if (!is_file)
    reader.add_code(words[0] == "-m" ? strf("import {}.__main__", words[1]) : words[1], ".");
  return reader.read_files(is_enough);
}

}  // namespace dtrain::launch
