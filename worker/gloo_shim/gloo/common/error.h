#pragma once

// Included by ProcessGroupGloo.hpp, which uses nothing from it. See gloo/algorithm.h.
