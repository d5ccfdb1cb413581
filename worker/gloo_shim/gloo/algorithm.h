#pragma once

// The headers in this folder stand in for Gloo's where LibTorch ships without them. They declare
// only what ProcessGroupGloo.hpp needs in order to parse. We never create or call these types;
// every object of them is made inside LibTorch, and ProcessGroupGloo holds them only by pointer.
