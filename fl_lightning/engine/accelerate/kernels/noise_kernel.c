/* Turns random words into normal noise, adds it to values and rounds the sums, in float64.
 *
 * It is `add_normal` and the rounding of randomness.py, whose dozen passes take several times as long. The logarithm,
 * sine and cosine are series that a compiler can vectorize, with enough terms for float64's last bits.
 */
#include <math.h>
#include <string.h>

#include "kernel.h"

enum { LOG_TERMS = 11, ANGLE_TERMS = 8 };

INLINE uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* For a number below 2^52, which is put into the mantissa of 2^52. AVX2 cannot convert 64-bit integers. */
INLINE double small_as_double(uint64_t number) { return from_bits(number | bits_of(0x1p52)) - 0x1p52; }

/* The nearest float64 to a word that is read as signed. */
INLINE double as_double(uint64_t word) {
    const double high = small_as_double((word >> 32) ^ 0x80000000) - 0x1p31;
    return high * 0x1p32 + small_as_double(word & 0xFFFFFFFF);
}

/* x is 2^exponent m, with m within a factor of sqrt 2 from 1. Then log m = 2 artanh s, where s = (m - 1) / (m + 1). */
INLINE double logarithm(double x) {
    const uint64_t biased = (bits_of(x) + bits_of(1.0) - bits_of(M_SQRT1_2)) >> 52;
    const double m = from_bits(bits_of(x) + bits_of(1.0) - (biased << 52)), s = (m - 1) / (m + 1);
    double series = 0;
    UNROLLED for (int k = LOG_TERMS - 1; k >= 0; k--) series = series * (s * s) + 2.0 / (2 * k + 1);
    return (small_as_double(biased) - 1023) * M_LN2 + s * series;
}

/* Of the angle pi word / 2^63. The word's top bits count quarter turns, and leave at most an eighth of a turn. */
INLINE void cosine_and_sine(uint64_t word, double *cosine, double *sine) {
    const uint64_t quarters = (word + (1ULL << 61)) >> 62;
    const double x = as_double(word - (quarters << 62)) * (M_PI * 0x1p-63);
    double even = 1, odd = 1;
    UNROLLED for (int k = ANGLE_TERMS; k > 0; k--) {
        even = 1 - even * (x * x * (1.0 / (2 * k * (2 * k - 1))));
        odd = 1 - odd * (x * x * (1.0 / (2 * k * (2 * k + 1))));
    }
    /* A quarter turn takes (cos, sin) to (-sin, cos). */
    const uint64_t swap = (bits_of(even) ^ bits_of(odd * x)) & -(quarters & 1);
    *cosine = from_bits(bits_of(even) ^ swap ^ ((quarters + 1) >> 1 << 63));
    *sine = from_bits(bits_of(odd * x) ^ swap ^ (quarters >> 1 << 63));
}

/* Box and Muller's method: the words' first half gives the radii, and the second the angles. Writes over the words. */
KERNEL void standard_normals(int64_t pairs, uint64_t *restrict radii, uint64_t *restrict angles) {
    for (int64_t i = 0; i < pairs; i++) radii[i] = bits_of(sqrt(-2 * logarithm((fabs(as_double(radii[i])) + 0.5) * 0x1p-63)));
    for (int64_t i = 0; i < pairs; i++) {
        double cosine, sine;
        cosine_and_sine(angles[i], &cosine, &sine);
        angles[i] = bits_of(from_bits(radii[i]) * sine);
        radii[i] = bits_of(from_bits(radii[i]) * cosine);
    }
}

/* `step` is a power of two, so that only `rint` and the last conversion round the sum. */
KERNEL void add_and_round(int64_t count, const float *values, const double *normals, double deviation, double step,
                          float *noisy) {
    const double steps_in_one = 1 / step;
    for (int64_t i = 0; i < count; i++) noisy[i] = rint((values[i] + deviation * normals[i]) * steps_in_one) * step;
}
