/* What every kernel has, and asks of the compiler. */
#include <stdint.h>

/* Raise this, and VERSION in loading.py, with any change to what a kernel's functions take or give. */
int version(void) { return 1; }

/* A KERNEL is compiled twice, and the loader takes the version that the CPU can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define KERNEL __attribute__((target_clones("arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("fma", "default")))
#else
#define KERNEL
#endif

#if defined(__x86_64__)
#define WITH_AVX512 __attribute__((target("avx512f,avx512vl,avx512bw,fma")))
#define HAS_AVX512 (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
#else
#define WITH_AVX512
#define HAS_AVX512 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")
