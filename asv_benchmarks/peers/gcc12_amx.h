/* For building ggml. GCC 12 takes ldtilecfg to read only 8 of its 64 bytes, and drops the stores to
 * the rest, so that ggml's AMX kernels crash. */
#ifdef __AMX_TILE__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#endif
