/* Matrix products whose left factor and result are addressed through tables of offsets, for several copies at once.
 *
 * With the right tables that is a convolution, the gradient of its weight or the gradient of its input, and no patches
 * are ever copied. Libraries are slow on these where layers are narrow and each client or record has its own result.
 * products.py makes the tables, owns the memory and asks what the CPU has. The file includes itself for each width.
 */
#ifndef LANES

#include "kernel.h"

#if defined(__x86_64__)
#define FOR_TARGET __attribute__((target(TARGET)))
#else
#define FOR_TARGET
#endif

enum { MOST_ROWS = 8, WHOLE_INNER = 600, INNER_BLOCK = 128 };

/* out[row, column] = bias[column] + sum over i of left[left_rows[row] + left_inner[i]] * right[i, column].
 * A row of the result starts at out_rows[row], and each LANES of its columns lie out_columns[column / LANES] further. */
typedef struct {
    int64_t copies, rows, inner, columns, adds, right_row;
    int64_t left_copy, right_copy, bias_copy, out_copy;
    const float *left, *right, *bias;
    float *out;
    const int64_t *left_rows, *left_inner, *out_rows, *out_columns;
} Product;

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
FOR_TARGET INLINE void NAME(strip)(
    const Product *p, int64_t copy, int64_t row, int64_t first, int64_t last, int64_t column, int64_t end,
    const int rows, const int vectors) {
    const float *left[MOST_ROWS];
    float *out[MOST_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        const int64_t own = row + r < p->rows ? row + r : p->rows - 1;
        left[r] = p->left + copy * p->left_copy + p->left_rows[own];
        out[r] = p->out + copy * p->out_copy + p->out_rows[own];
    }
    for (; column < end; column += vectors * LANES) {
        const float *right = p->right + copy * p->right_copy + first * p->right_row + column;
        Lanes sums[MOST_ROWS][2];
        int64_t places[2];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Lanes start = p->bias && !first ? ((const Lanes *)(p->bias + copy * p->bias_copy + column))[v] : (Lanes){0};
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = start;
            places[v] = p->out_columns[column / LANES + v];
        }
        for (int64_t i = first; i < last; i++, right += p->right_row) {
            const int64_t at = p->left_inner[i];
            UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] += left[r][at] * ((const Lanes *)right)[v];
        }
        if (p->adds || first) {
            UNROLLED for (int r = 0; r < rows; r++) if (row + r < p->rows)
                UNROLLED for (int v = 0; v < vectors; v++) *(Lanes *)(out[r] + places[v]) += sums[r][v];
        } else {
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++) *(Lanes *)(out[r] + places[v]) = sums[r][v];
        }
    }
}

FOR_TARGET void NAME(multiply)(const Product *given) {
    const Product own = *given, *p = &own;
    const int64_t block = p->inner > WHOLE_INNER ? INNER_BLOCK : p->inner;
    const int64_t paired = p->columns - p->columns % (2 * LANES);
    for (int64_t copy = 0; copy < p->copies; copy++)
        for (int64_t first = 0; first < p->inner; first += block) {
            const int64_t last = first + block < p->inner ? first + block : p->inner;
            for (int64_t row = 0; row < p->rows && paired; row += WIDE_ROWS)
                NAME(strip)(p, copy, row, first, last, 0, paired, WIDE_ROWS, 2);
            for (int64_t row = 0; row < p->rows && paired < p->columns; row += MOST_ROWS)
                NAME(strip)(p, copy, row, first, last, paired, p->columns, MOST_ROWS, 1);
        }
}

#undef Lanes
#endif
