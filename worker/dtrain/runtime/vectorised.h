#pragma once

/// Compiles a function once for each instruction set; the loader picks the best that the CPU has.
/// The second form adds AVX-512, for loops that arithmetic limits and not memory.
#ifdef __x86_64__
#define DTRAIN_VECTORISED __attribute__((target_clones("avx2", "default")))
#define DTRAIN_WIDELY_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define DTRAIN_WIDELY_VECTORISED
#define DTRAIN_VECTORISED
#endif
