/* Convolutions and their gradients, for several copies with weights of their own.
 *
 * Each is a matrix product whose factors are addressed through tables of offsets, so no patches are ever copied. A few
 * images at a time are padded, and stay in the cache. Libraries are slow where layers are narrow and each client or
 * record has its own result. products.py makes the tables, owns the memory and asks what the CPU has. The file includes
 * itself for each width of vector.
 */
#ifndef LANES

#include <string.h>

#include "kernel.h"

#if defined(__x86_64__)
#define FOR_TARGET __attribute__((target(TARGET)))
#else
#define FOR_TARGET
#endif

enum { MOST_ROWS = 8, WHOLE_INNER = 600, INNER_BLOCK = 128 };

/* An image has `lines` of `line` values, and `padded_size` values with its margins. `group` of them fit in `padded`,
 * whose margins are zeros. In it, the tables say where each line and each window starts, and where a window's values
 * lie from there. A step is the distance from one copy's array to the next, which is 0 where they share it. */
typedef struct {
    int64_t copies, batch, group, lines, line, padded_size, positions, taps, outputs;
    int64_t images_step, weights_step, biases_step;
    const int64_t *line_starts, *window_starts, *tap_offsets;
    float *padded;
} Layer;

/* Places in an array: from a table, or else so many values apart. */
typedef struct {
    const int64_t *table;
    int64_t step;
} Places;

INLINE int64_t place(Places places, int64_t index) { return places.table ? places.table[index] : index * places.step; }

/* out[row, column] = bias[column] + the sum over i of left[row, i] * right[i, column]. With `adds`, it adds to `out`. */
typedef struct {
    int64_t rows, inner, columns;
    const float *left, *right, *bias;
    float *out;
    Places left_rows, left_inner, out_rows, out_columns;
    int adds;
} Product;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE const float *with_margins(const Layer *layer, const float *images, int64_t count) {
    if (layer->padded_size == layer->lines * layer->line) return images;
    for (int64_t line = 0; line < count * layer->lines; line++)
        memcpy(layer->padded + layer->line_starts[line], images + line * layer->line, layer->line * sizeof(float));
    return layer->padded;
}

#define LANES 16
#define WIDE_ROWS 8
#define TARGET "avx512f,fma"
#define NAME(name) name##_avx512
#include "products_kernel.c"
#undef LANES
#undef WIDE_ROWS
#undef TARGET
#undef NAME
/* Twelve sums, two vectors of the right factor and one value of the left fill AVX2's sixteen registers. */
#define LANES 8
#define WIDE_ROWS 6
#define TARGET "avx2,fma"
#define NAME(name) name##_avx2
#include "products_kernel.c"

#else

typedef float NAME(Lanes) __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
#define Lanes NAME(Lanes)

/* Some rows, in tiles of one or two vectors of columns, which stay in registers. Rows past the end repeat the last. */
FOR_TARGET INLINE void NAME(strip)(const Product *p, int64_t row, int64_t first, int64_t last, int64_t column, int64_t end,
                                   const int rows, const int vectors) {
    const float *left[MOST_ROWS];
    float *out[MOST_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        left[r] = p->left + place(p->left_rows, smaller(row + r, p->rows - 1));
        out[r] = p->out + place(p->out_rows, smaller(row + r, p->rows - 1));
    }
    for (; column < end; column += vectors * LANES) {
        const float *right = p->right + first * p->columns + column;
        Lanes sums[MOST_ROWS][2];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Lanes start = p->bias && !first ? ((const Lanes *)(p->bias + column))[v] : (Lanes){0};
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = start;
        }
        for (int64_t i = first; i < last; i++, right += p->columns) {
            const int64_t at = place(p->left_inner, i);
            UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] += left[r][at] * ((const Lanes *)right)[v];
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int64_t at = place(p->out_columns, column + v * LANES);
            if (p->adds || first) {
                UNROLLED for (int r = 0; r < rows; r++) if (row + r < p->rows) *(Lanes *)(out[r] + at) += sums[r][v];
            } else {
                UNROLLED for (int r = 0; r < rows; r++) *(Lanes *)(out[r] + at) = sums[r][v];
            }
        }
    }
}

FOR_TARGET INLINE void NAME(multiply)(const Product p) {
    const int64_t block = p.inner > WHOLE_INNER ? INNER_BLOCK : p.inner, paired = p.columns - p.columns % (2 * LANES);
    for (int64_t first = 0; first < p.inner; first += block) {
        const int64_t last = smaller(first + block, p.inner);
        for (int64_t row = 0; row < p.rows && paired; row += WIDE_ROWS)
            NAME(strip)(&p, row, first, last, 0, paired, WIDE_ROWS, 2);
        for (int64_t row = 0; row < p.rows && paired < p.columns; row += MOST_ROWS)
            NAME(strip)(&p, row, first, last, paired, p.columns, MOST_ROWS, 1);
    }
}

/* A weight is (taps, outputs). `biases` may be null. */
FOR_TARGET void NAME(forward)(const Layer *layer, const float *images, const float *weights, const float *biases,
                              float *out) {
    const Layer l = *layer;
    if (!l.window_starts || !l.tap_offsets) __builtin_unreachable();
    for (int64_t copy = 0; copy < l.copies; copy++)
        for (int64_t first = 0; first < l.batch; first += l.group) {
            const int64_t count = smaller(l.group, l.batch - first);
            NAME(multiply)((Product){
                .rows = count * l.positions, .inner = l.taps, .columns = l.outputs,
                .left = with_margins(layer, images + copy * l.images_step + first * l.lines * l.line, count),
                .left_rows = {l.window_starts}, .left_inner = {l.tap_offsets},
                .right = weights + copy * l.weights_step, .bias = biases ? biases + copy * l.biases_step : NULL,
                .out = out + (copy * l.batch + first) * l.positions * l.outputs,
                .out_rows = {.step = l.outputs}, .out_columns = {.step = 1}});
        }
}

/* Each copy's own. `of_biases` may be null. */
FOR_TARGET void NAME(of_weights)(const Layer *layer, const float *images, const float *of_out, float *of_weights,
                                 float *of_biases) {
    const Layer l = *layer;
    if (!l.window_starts || !l.tap_offsets) __builtin_unreachable();
    for (int64_t copy = 0; copy < l.copies; copy++)
        for (int64_t first = 0; first < l.batch; first += l.group) {
            const int64_t count = smaller(l.group, l.batch - first), rows = count * l.positions;
            const float *gradient = of_out + (copy * l.batch + first) * l.positions * l.outputs;
            NAME(multiply)((Product){
                .rows = l.taps, .inner = rows, .columns = l.outputs,
                .left = with_margins(layer, images + copy * l.images_step + first * l.lines * l.line, count),
                .left_rows = {l.tap_offsets}, .left_inner = {l.window_starts}, .right = gradient,
                .out = of_weights + copy * l.taps * l.outputs,
                .out_rows = {.step = l.outputs}, .out_columns = {.step = 1}, .adds = first > 0});
            for (int64_t column = 0; column < l.outputs && of_biases; column += LANES)
                for (int64_t start = 0; start < rows; start += INNER_BLOCK) {
                    Lanes sum = {0}, *total = (Lanes *)(of_biases + copy * l.outputs + column);
                    for (int64_t row = start; row < smaller(start + INNER_BLOCK, rows); row++)
                        sum += *(const Lanes *)(gradient + row * l.outputs + column);
                    if (first || start) sum += *total;
                    *total = sum;
                }
        }
}

/* A weight is (outputs, taps) here, and the images' channels must fill whole vectors. */
FOR_TARGET void NAME(of_images)(const Layer *layer, const float *weights, const float *of_out, float *of_images) {
    const Layer l = *layer;
    if (!l.window_starts || !l.tap_offsets) __builtin_unreachable();
    for (int64_t copy = 0; copy < l.copies; copy++)
        for (int64_t first = 0; first < l.batch; first += l.group) {
            const int64_t count = smaller(l.group, l.batch - first), number = copy * l.batch + first;
            memset(l.padded, 0, count * l.padded_size * sizeof(float));
            NAME(multiply)((Product){
                .rows = count * l.positions, .inner = l.outputs, .columns = l.taps,
                .left = of_out + number * l.positions * l.outputs,
                .left_rows = {.step = l.outputs}, .left_inner = {.step = 1}, .right = weights + copy * l.weights_step,
                .out = l.padded, .out_rows = {l.window_starts}, .out_columns = {l.tap_offsets}, .adds = 1});
            for (int64_t line = 0; line < count * l.lines; line++)
                memcpy(of_images + (number * l.lines + line) * l.line, l.padded + l.line_starts[line], l.line * sizeof(float));
        }
}

#undef Lanes
#endif
