#pragma once

/// Compiles a function once for each instruction set; the loader picks the best that the CPU has.
#ifdef __x86_64__
#define DTRAIN_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define DTRAIN_VECTORISED
#endif
