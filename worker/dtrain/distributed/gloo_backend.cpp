// The only file that sees Gloo's headers, or their stand-ins in gloo_shim/.
#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif

#include <cstdlib>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "dtrain/distributed/backend.h"
#include "dtrain/text.h"

namespace dtrain::detail {

BackendPtr connect_gloo(const BackendRequest& request) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(request.timeout);
  const char* const interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (request.size() == 1) {
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } else if (interfaces != nullptr && *interfaces != '\0') {
    for (const std::string& name : split(interfaces, ',')) {
      options->devices.push_back(Gloo::createDeviceForInterface(name));
    }
  } else {
    options->devices.push_back(Gloo::createDefaultDevice());
  }
  options->threads = 2 * static_cast<int>(options->devices.size());
  return c10::make_intrusive<Gloo>(request.store, request.rank, request.size(), options);
}

}  // namespace dtrain::detail
