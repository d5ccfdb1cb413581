#include "launcher/plan/secret.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "dtrain/error.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/plan/resolve.h"

namespace dtrain::launch {
namespace {

std::string new_secret() { return random_id() + random_id() + random_id() + random_id(); }

fs::path users_file(const Environment& environment) {
  const fs::path chosen = value_of(environment, "XDG_CONFIG_HOME");
  const fs::path home = value_of(environment, "HOME");
  if (!chosen.is_absolute() && !home.is_absolute()) throw std::runtime_error("HOME is not set");
  return (chosen.is_absolute() ? chosen : home / ".config") / "dtrain" / "secret";
}

// A link appears whole and never replaces a file, also on NFS. So of many nodes that come at once
// one wins, and all read that one's.
void make_unless_present(const fs::path& file) {
  if (is_present(file)) return;
  fs::create_directories(file.parent_path());
  const fs::path draft = strf("{}.{}", file.native(), random_id());
  const UniqueFd out(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!out) throw_errno("cannot write in " + in_quotes(file.parent_path().native()));
  std::error_code error = write_all(out.get(), new_secret() + '\n');
  if (!error && ::fsync(out.get()) != 0) error = {errno, std::system_category()};
  if (!error) fs::create_hard_link(draft, file, error);
  fs::remove(draft);
  if (error && error != std::errc::file_exists)
    throw std::system_error(error, "cannot write " + in_quotes(file.native()));
}

std::string read_secret(const fs::path& file, const std::string& name) {
  std::string secret(trim(read_input(file, name)));
  if (!secret.empty()) return secret;
  throw InputError(strf("{}: {} is empty; fill it, for example with `openssl rand -hex 32`", name,
                        in_quotes(file.native())));
}

std::string users_secret(const Environment& environment) {
  fs::path file;
  try {
    make_unless_present(file = users_file(environment));
  } catch (const std::runtime_error& error) {
    throw InputError(
        strf("cannot make a secret for the job's nodes: {}; give each the same DTRAIN_SECRET or "
             "--secret-file, or on a trusted network --no-secret",
             error.what()));
  }
  if (struct stat status{}; ::stat(file.c_str(), &status) == 0 && (status.st_mode & 077) != 0) {
    throw InputError(strf("others can read or write your secret; remove it, or run chmod 600 {}",
                          shell_quote(printable(file.native()))));
  }
  return read_secret(file, "the secret");
}

}  // namespace

std::string choose_secret(const LaunchOptions& options, const Environment& environment,
                          const Rendezvous& rendezvous) {
  if (options.no_secret && !options.secret_file.empty())
    throw InputError("--no-secret and --secret-file cannot go together; give one of them");
  if (options.no_secret) return "";
  if (!options.secret_file.empty()) return read_secret(options.secret_file, "--secret-file");
  std::string given(trim(value_of(environment, kSecretVariable)));
  if (!given.empty()) return given;
  // Hosts are sent the secret through ssh.
  if (!rendezvous.hosts.empty()) return new_secret();
  return rendezvous.nodes.max > 1 ? users_secret(environment) : "";
}

}  // namespace dtrain::launch
