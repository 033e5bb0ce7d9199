/* A 5x5 convolution, 2x2 max pooling and a ReLU in one pass, for several clients with weights of their own.
 *
 * Library kernels waste most of their time on layers as narrow as LeNet-5's. Here an image stays in the first-level
 * cache, and the backward pass visits only the outputs that won their pooling window and passed the ReLU: about one
 * in eight. conv_pool.py checks the shapes and owns the memory. The file includes itself for float and for double.
 */
#ifndef REAL

#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { LANES = 8, TAPS = 5, DEAD = 4, WINDOWS = 5 };

/* How the images are given. Planes are (channels, height, width), and pixels are planes of bytes. */
enum { CHANNELS_LAST, PLANES, PIXELS };

/* `height` and `width` include the padding. Where `shared` is set, all the clients have the first one's weights. */
typedef struct {
    int64_t clients, batch, height, width, channels, outputs, padding, form, shared;
} Shape;

/* Narrowing takes vector instructions only in steps of a half. */
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* Zeros that start at a cache line, with room for a vector that reaches past their end. */
static void *scratch(size_t bytes) {
    bytes = bytes / 64 * 64 + 128;
    void *memory = aligned_alloc(64, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

#define REAL float
#define MASK int32_t
#define NAME(name) name##_float32
#include "conv_pool_kernel.c"
#undef REAL
#undef MASK
#undef NAME
#define REAL double
#define MASK int64_t
#define NAME(name) name##_float64
#include "conv_pool_kernel.c"

#else

typedef REAL NAME(Lanes) __attribute__((vector_size(LANES * sizeof(REAL)), aligned(sizeof(REAL)), may_alias));
typedef REAL NAME(Pair) __attribute__((vector_size(2 * LANES * sizeof(REAL)), aligned(sizeof(REAL)), may_alias));
typedef MASK NAME(Mask) __attribute__((vector_size(LANES * sizeof(REAL))));
#define Lanes NAME(Lanes)
#define Pair NAME(Pair)
#define Mask NAME(Mask)

INLINE REAL NAME(value)(const void *images, int64_t at, const int form) {
    return form == PIXELS ? ((const uint8_t *)images)[at] / 127.5f - 1.0f : ((const REAL *)images)[at];
}

INLINE void NAME(as_planes)(const Shape s, const void *restrict images, int64_t number, REAL *restrict padded,
                            const int form) {
    const int64_t width = s.width - 2 * s.padding, height = s.height - 2 * s.padding, area = height * width;
    /* Without padding, a plane is one long row. */
    const int64_t rows = s.padding ? height : 1, length = s.padding ? width : area, first = number * s.channels * area;
    for (int64_t c = 0; c < s.channels; c++)
        for (int64_t y = 0; y < rows; y++)
            for (int64_t x = 0; x < length; x++) {
                const int64_t at = form == CHANNELS_LAST ? (y * width + x) * s.channels + c : c * area + y * width + x;
                padded[(c * s.height + y + s.padding) * s.width + s.padding + x] = NAME(value)(images, first + at, form);
            }
}

INLINE void NAME(as_channels_last)(const Shape s, const void *restrict images, int64_t number, REAL *restrict padded,
                                   const int form, const int64_t channels) {
    const int64_t width = s.width - 2 * s.padding, height = s.height - 2 * s.padding, area = height * width;
    const int64_t rows = s.padding ? height : 1, length = s.padding ? width : area, first = number * channels * area;
    for (int64_t y = 0; y < rows; y++) {
        REAL *row = padded + ((y + s.padding) * s.width + s.padding) * channels;
        if (form == CHANNELS_LAST)
            memcpy(row, (const REAL *)images + first + y * width * channels, length * channels * sizeof(REAL));
        else
            for (int64_t x = 0; x < length; x++)
                for (int64_t c = 0; c < channels; c++)
                    row[x * channels + c] = NAME(value)(images, first + c * area + y * width + x, form);
    }
}

/* These two write one image inside the margins of `padded`, with pixels scaled to [-1, 1]. The compiler uses vectors only
 * for a form that it knows, and interleaves only a number of channels that it knows. */
KERNEL static void NAME(fetch_planes)(const Shape *s, const void *images, int64_t number, REAL *padded) {
    if (s->form == PIXELS) NAME(as_planes)(*s, images, number, padded, PIXELS);
    else if (s->form == PLANES) NAME(as_planes)(*s, images, number, padded, PLANES);
    else NAME(as_planes)(*s, images, number, padded, CHANNELS_LAST);
}

KERNEL static void NAME(fetch_channels_last)(const Shape *s, const void *images, int64_t number, REAL *padded) {
    if (s->form == CHANNELS_LAST) NAME(as_channels_last)(*s, images, number, padded, CHANNELS_LAST, s->channels);
    else if (s->form == PLANES && s->channels == 3) NAME(as_channels_last)(*s, images, number, padded, PLANES, 3);
    else if (s->form == PLANES) NAME(as_channels_last)(*s, images, number, padded, PLANES, s->channels);
    else if (s->channels == 1) NAME(as_channels_last)(*s, images, number, padded, PIXELS, 1);
    else if (s->channels == 3) NAME(as_channels_last)(*s, images, number, padded, PIXELS, 3);
    else NAME(as_channels_last)(*s, images, number, padded, PIXELS, s->channels);
}

/* All the images scaled and channels-last, for other layers than this one. */
int NAME(scale)(const Shape *s, const uint8_t *pixels, REAL *images) {
    for (int64_t number = 0; number < s->clients * s->batch; number++)
        NAME(fetch_channels_last)(s, pixels, number, images + number * s->height * s->width * s->channels);
    return 0;
}

/* Writes a window's outputs, and which of its four positions won, or DEAD.
 * Whole vectors are written, so spare lanes spill into the next window's first outputs, which must be written later. */
INLINE void NAME(pool)(const Lanes *sums, REAL *pooled, uint8_t *winners) {
    /* Starting from zero is the ReLU, and a strict comparison keeps the first of a tie.
     * A NaN wins, as in torch, so that a client that diverges is noticed. */
    Mask best = {0}, winner = (Mask){0} + DEAD;
    UNROLLED for (int position = 0; position < 4; position++) {
        const Lanes sum = sums[position];
        const Mask wins = (sum > (Lanes)best) | (sum != sum);
        best = (wins & (Mask)sum) | (~wins & best);
        winner = (wins & position) | (~wins & winner);
    }
    *(Lanes *)pooled = (Lanes)best;
    *(Bytes *)winners = __builtin_convertvector(__builtin_convertvector(winner, Shorts), Bytes);
}

/* LANES outputs of one image, which is in planes. Two windows' sums and a row of the kernel fill AVX2's registers. */
KERNEL static void NAME(two_windows_at_once)(const Shape *s, const REAL *image, const Pair *kernel, REAL *pooled,
                                             uint8_t *winners) {
    const int64_t channels = s->channels, outputs = s->outputs, line = s->width, area = s->height * line;
    const uint32_t columns = (s->width - 4) / 2, windows = (s->height - 4) / 2 * columns;
    const Lanes bias = *(const Lanes *)(kernel + channels * (TAPS + 1) * TAPS);
    for (uint32_t start = 0; start < windows; start += 2) {
        /* An odd last one is done with its neighbour. */
        const uint32_t first = start + 2 > windows ? windows - 2 : start;
        const REAL *corners[2];
        UNROLLED for (int own = 0; own < 2; own++)
            corners[own] = image + (first + own) / columns * 2 * line + (first + own) % columns * 2;
        Lanes sums[2][4] = {{bias, bias, bias, bias}, {bias, bias, bias, bias}};
        for (int64_t c = 0; c < channels; c++)
            ROLLED for (int64_t down = 0; down < TAPS; down++) {
                const Pair *w = kernel + (c * (TAPS + 1) + down) * TAPS;
                UNROLLED for (int x = 0; x <= TAPS; x++) UNROLLED for (int own = 0; own < 2; own++)
                    UNROLLED for (int y = 0; y < 2; y++) {
                        const REAL value = (corners[own] + c * area + (down + y) * line)[x];
                        if (x < TAPS) sums[own][2 * y] += value * *(const Lanes *)(w + x);
                        if (x > 0) sums[own][2 * y + 1] += value * *(const Lanes *)(w + x - 1);
                    }
            }
        UNROLLED for (int own = 0; own < 2; own++)
            NAME(pool)(sums[own], pooled + (first + own) * outputs, winners + (first + own) * outputs);
    }
}

/* The same, and to the same bits, with AVX-512. A vector holds both rows of a window, so each of the six input rows
 * meets one kernel row in its first half and the row before in its second. */
WITH_AVX512 static void NAME(two_rows_at_once)(const Shape *s, const REAL *image, const Pair *kernel, REAL *pooled,
                                               uint8_t *winners) {
    const int64_t channels = s->channels, outputs = s->outputs, line = s->width, area = s->height * line;
    const int64_t rows = (s->height - 4) / 2, columns = (s->width - 4) / 2;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t start = 0; start < columns; start += WINDOWS) {
            const int64_t column = start + WINDOWS > columns ? columns - WINDOWS : start;
            const REAL *corner = image + 2 * row * line + 2 * column;
            Pair sums[2 * WINDOWS];
            UNROLLED for (int at = 0; at < 2 * WINDOWS; at++) sums[at] = kernel[channels * (TAPS + 1) * TAPS];
            for (int64_t c = 0; c < channels; c++)
                ROLLED for (int64_t down = 0; down <= TAPS; down++) {
                    const Pair *w = kernel + (c * (TAPS + 1) + down) * TAPS;
                    UNROLLED for (int x = 0; x < 2 * WINDOWS + TAPS - 1; x++) {
                        const REAL value = (corner + c * area + down * line)[x];
                        UNROLLED for (int at = 0; at < 2 * WINDOWS; at++)
                            if (x >= at && x - at < TAPS) sums[at] += value * w[x - at];
                    }
                }
            UNROLLED for (int window = 0; window < WINDOWS; window++) {
                const union { Pair both; Lanes row[2]; } left = {sums[2 * window]}, right = {sums[2 * window + 1]};
                const int64_t at = (row * columns + column + window) * outputs;
                NAME(pool)((Lanes[]){left.row[0], right.row[0], left.row[1], right.row[1]}, pooled + at, winners + at);
            }
        }
}

/* `pooled` and `winners` need LANES values of slack. Returns 1 without memory. */
int NAME(forward)(const Shape *s, const void *images, const REAL *weights, const REAL *biases, REAL *pooled,
                  uint8_t *winners) {
    const int64_t outputs = s->outputs, blocks = (outputs + LANES - 1) / LANES, size = s->channels * (TAPS + 1) * TAPS + 1;
    const int64_t windows = (s->height - 4) / 2 * ((s->width - 4) / 2);
    const int is_wide = sizeof(REAL) == sizeof(float) && s->width - 4 >= 2 * WINDOWS && HAS_AVX512;
    /* For each block of LANES outputs, its weights as `two_rows_at_once` needs them, and then its biases. */
    Pair *kernels = scratch(blocks * size * sizeof(Pair));
    REAL *padded = scratch(s->height * s->width * s->channels * sizeof(REAL));
    const int failed = !kernels || !padded;
    for (int64_t client = 0; client < s->clients && !failed; client++) {
        for (int64_t output = 0; output < outputs; output++) {
            Pair *kernel = kernels + output / LANES * size;
            const int lane = output % LANES;
            kernel[size - 1][lane] = kernel[size - 1][LANES + lane] = *biases++;
            for (int64_t c = 0; c < s->channels && !(client && s->shared); c++, kernel += (TAPS + 1) * TAPS)
                for (int tap = 0; tap < TAPS * TAPS; tap++) kernel[tap][lane] = kernel[tap + TAPS][LANES + lane] = *weights++;
        }
        for (int64_t number = client * s->batch; number < (client + 1) * s->batch; number++) {
            NAME(fetch_planes)(s, images, number, padded);
            /* Only the last block has spare lanes, so it goes first. */
            for (int64_t block = blocks - 1; block >= 0; block--) {
                const int64_t at = number * windows * outputs + block * LANES;
                if (is_wide) NAME(two_rows_at_once)(s, padded, kernels + block * size, pooled + at, winners + at);
                else NAME(two_windows_at_once)(s, padded, kernels + block * size, pooled + at, winners + at);
            }
        }
    }
    free(kernels);
    free(padded);
    return failed;
}

/* An output that passed its gradient back: the image's position at which its kernel starts, and that gradient. */
typedef struct {
    int32_t position;
    REAL gradient;
} NAME(Live);
#define Live NAME(Live)

/* One output channel's. They are listed without a branch, which would be mispredicted half the time. */
INLINE int64_t NAME(list_live)(const Shape *s, const uint8_t *winners, const REAL *of_pooled, Live *live) {
    const int32_t offsets[] = {0, 1, s->width, s->width + 1, 0};
    Live *next = live;
    for (int32_t y = 0; y + 5 < s->height; y += 2)
        for (int32_t x = 0; x + 5 < s->width; x += 2, winners += s->outputs, of_pooled += s->outputs) {
            const uint8_t winner = *winners;
            *next = (Live){y * s->width + x + offsets[winner], *of_pooled};
            next += winner != DEAD;
        }
    return next - live;
}

/* A kernel row's TAPS x channels values lie side by side in an image. This adds to so many vectors of each row,
 * and returns the sum of the gradients, which is the bias's. */
INLINE REAL NAME(add_to_weights)(const Shape *s, const REAL *image, const Live *live, int64_t count, Lanes *sums,
                                 int64_t runs, const int vectors) {
    Lanes sum[TAPS][2] = {{{0}}};
    REAL total = 0;
    for (int64_t i = 0; i < count; i++) {
        const REAL *corner = image + live[i].position * s->channels;
        UNROLLED for (int down = 0; down < TAPS; down++, corner += s->width * s->channels)
            UNROLLED for (int v = 0; v < vectors; v++) sum[down][v] += live[i].gradient * ((const Lanes *)corner)[v];
        total += live[i].gradient;
    }
    UNROLLED for (int down = 0; down < TAPS; down++) UNROLLED for (int v = 0; v < vectors; v++)
        sums[down * runs + v] += sum[down][v];
    return total;
}

/* Adds to a vector of channels at each position. Vectors that overlapped in part would stall the processor. */
INLINE void NAME(add_to_image)(const Shape *s, const Lanes *kernel, const Live *live, int64_t count, Lanes *of_image) {
    for (int64_t i = 0; i < count; i++) {
        const REAL gradient = live[i].gradient;
        Lanes *row = of_image + live[i].position;
        UNROLLED for (int down = 0; down < TAPS; down++, row += s->width)
            UNROLLED for (int x = 0; x < TAPS; x++) row[x] += gradient * kernel[down * TAPS + x];
    }
}

/* Moves what `add_to_image` has summed to its place, without the margins, and leaves zeros. It spills as `pool` does. */
INLINE void NAME(hand_over)(const Shape *s, Lanes *sums, int64_t blocks, REAL *of_image) {
    for (int64_t y = s->padding; y < s->height - s->padding; y++)
        for (int64_t x = s->padding; x < s->width - s->padding; x++, of_image += s->channels)
            for (int64_t block = 0; block < blocks; block++)
                ((Lanes *)of_image)[block] = sums[(block * s->height + y) * s->width + x];
    memset(sums, 0, blocks * s->height * s->width * sizeof(Lanes));
}

/* `of_images` may be null. It is channels-last, and needs LANES values of slack. Returns 1 without memory. */
KERNEL int NAME(backward)(const Shape *given, const void *images, const REAL *weights, const uint8_t *winners,
                          const REAL *of_pooled, REAL *of_images, REAL *of_weights, REAL *of_biases) {
    const Shape own = *given, *s = &own;
    const int64_t channels = s->channels, outputs = s->outputs, area = s->height * s->width;
    const int64_t windows = (s->height - 4) / 2 * ((s->width - 4) / 2), taps = channels * TAPS * TAPS;
    const int64_t runs = (TAPS * channels + LANES - 1) / LANES, blocks = of_images ? (channels + LANES - 1) / LANES : 0;
    const int64_t values = (s->height - 2 * s->padding) * (s->width - 2 * s->padding) * channels;
    Lanes *kernels = scratch(outputs * blocks * TAPS * TAPS * sizeof(Lanes));
    Lanes *sums = scratch(outputs * TAPS * runs * sizeof(Lanes)), *of_image = scratch(blocks * area * sizeof(Lanes));
    REAL *padded = scratch(area * channels * sizeof(REAL));
    Live *live = scratch(windows * sizeof(Live));
    const int failed = !kernels || !sums || !of_image || !padded || !live;
    for (int64_t client = 0; client < s->clients && !failed; client++) {
        memset(sums, 0, outputs * TAPS * runs * sizeof(Lanes));
        memset(of_biases + client * outputs, 0, outputs * sizeof(REAL));
        for (int64_t output = 0; output < outputs && of_images && !(client && s->shared); output++)
            for (int64_t c = 0; c < channels; c++)
                for (int tap = 0; tap < TAPS * TAPS; tap++)
                    kernels[(output * blocks + c / LANES) * TAPS * TAPS + tap][c % LANES] =
                        weights[(client * outputs + output) * taps + c * TAPS * TAPS + tap];
        for (int64_t number = client * s->batch; number < (client + 1) * s->batch; number++) {
            NAME(fetch_channels_last)(s, images, number, padded);
            for (int64_t output = 0; output < outputs; output++) {
                const int64_t first = number * windows * outputs + output;
                const int64_t count = NAME(list_live)(s, winners + first, of_pooled + first, live);
                REAL of_bias = 0;
                for (int64_t run = 0; run < runs; run += 2) {
                    Lanes *sum = sums + output * TAPS * runs + run;
                    of_bias = run + 1 < runs ? NAME(add_to_weights)(s, padded + run * LANES, live, count, sum, runs, 2)
                                             : NAME(add_to_weights)(s, padded + run * LANES, live, count, sum, runs, 1);
                }
                of_biases[client * outputs + output] += of_bias;
                for (int64_t block = 0; block < blocks; block++) {
                    const Lanes *kernel = kernels + (output * blocks + block) * TAPS * TAPS;
                    NAME(add_to_image)(s, kernel, live, count, of_image + block * area);
                }
            }
            if (of_images) NAME(hand_over)(s, of_image, blocks, of_images + number * values);
        }
        for (int64_t output = 0; output < outputs; output++)
            for (int64_t c = 0; c < channels; c++)
                UNROLLED for (int down = 0; down < TAPS; down++) UNROLLED for (int x = 0; x < TAPS; x++)
                    *of_weights++ = ((REAL *)(sums + (output * TAPS + down) * runs))[x * channels + c];
    }
    free(kernels);
    free(sums);
    free(of_image);
    free(padded);
    free(live);
    return failed;
}

#undef Lanes
#undef Pair
#undef Mask
#undef Live
#endif
