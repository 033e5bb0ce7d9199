/* Group and instance normalization of channels-last images, for several copies with weights of their own.
 *
 * torch's channels-last kernel is slow on large images, and takes the variance as a difference of squares, which fails
 * where the mean is large. Here each example gets the gradients of its own weight and bias for nothing.
 * group_norm.py checks the shapes and owns the memory.
 */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* Floats are summed over so many rows, and those sums in double. */
enum { BLOCK = 64 };

/* An example has `rows` of `width` values, and a row holds the channels of one or more positions. */
typedef struct {
    int64_t copies, batch, rows, width, channels, groups;
    double eps;
} Shape;

/* For each channel, the sums of (a - a_shift) and of (a - a_shift) (x - x_shift). The shifts are as wide as a row. */
INLINE void sum_up(const Shape *s, const float *restrict a, const float *restrict a_shift, const float *restrict x,
                   const float *restrict x_shift, double *restrict sums, double *restrict products) {
    const int64_t width = s->width, channels = s->channels;
    float sum[width], product[width];
    for (int64_t c = 0; c < channels; c++) sums[c] = products[c] = 0;
    for (int64_t first = 0; first < s->rows; first += BLOCK) {
        for (int64_t j = 0; j < width; j++) sum[j] = product[j] = 0;
        for (int64_t row = first; row < first + BLOCK && row < s->rows; row++)
            for (int64_t j = 0; j < width; j++) {
                const float value = a[row * width + j] - a_shift[j];
                sum[j] += value;
                product[j] += value * (x[row * width + j] - x_shift[j]);
            }
        for (int64_t start = 0; start < width; start += channels)
            for (int64_t c = 0; c < channels; c++) sums[c] += sum[start + c], products[c] += product[start + c];
    }
}

/* Gives each channel the mean over its group's values, from each channel's sum. */
INLINE void average_groups(const Shape *s, const double *sums, float *means) {
    const int64_t size = s->channels / s->groups;
    const double share = (double)s->groups / (s->rows * s->width);
    for (int64_t first = 0; first < s->channels; first += size) {
        double total = 0;
        for (int64_t c = first; c < first + size; c++) total += sums[c];
        for (int64_t c = first; c < first + size; c++) means[c] = total * share;
    }
}

/* Repeats the channels' values over the width of a row. */
INLINE void widen(const Shape *s, const float *values, float *row) {
    for (int64_t start = 0; start < s->width; start += s->channels)
        memmove(row + start, values, s->channels * sizeof(float));
}

/* `means` and `scales`, the inverse deviations, are (examples, channels). */
KERNEL void forward(const Shape *s, const float *restrict images, const float *weights, const float *biases,
                    float *restrict out, float *means, float *scales) {
    const int64_t width = s->width, channels = s->channels, size = s->rows * width;
    float zeros[width], mean[width], factor[width], bias[width];
    double sums[channels], squares[channels];
    memset(zeros, 0, sizeof(zeros));
    for (int64_t example = 0; example < s->copies * s->batch; example++, means += channels, scales += channels) {
        const float *x = images + example * size, *weight = weights + example / s->batch * channels;
        sum_up(s, x, zeros, x, zeros, sums, squares);
        average_groups(s, sums, means);
        widen(s, means, mean);
        sum_up(s, x, mean, x, mean, sums, squares);
        average_groups(s, squares, scales);
        for (int64_t c = 0; c < channels; c++) {
            scales[c] = 1 / sqrtf(scales[c] + (float)s->eps);
            factor[c] = scales[c] * weight[c];
        }
        widen(s, factor, factor);
        widen(s, biases + example / s->batch * channels, bias);
        for (int64_t at = 0; at < size; at += width)
            for (int64_t j = 0; j < width; j++) out[example * size + at + j] = (x[at + j] - mean[j]) * factor[j] + bias[j];
    }
}

/* `of_weights` and `of_biases` are (examples, channels). */
KERNEL void backward(const Shape *s, const float *restrict images, const float *weights, const float *means,
                     const float *scales, const float *restrict of_out, float *restrict of_images, float *of_weights,
                     float *of_biases) {
    const int64_t width = s->width, channels = s->channels, size = s->rows * width;
    float zeros[width], mean[width], factor[width], offset[width], slope[width];
    double sums[channels], products[channels];
    memset(zeros, 0, sizeof(zeros));
    for (int64_t example = 0; example < s->copies * s->batch; example++, means += channels, scales += channels) {
        const float *x = images + example * size, *g = of_out + example * size;
        const float *weight = weights + example / s->batch * channels;
        widen(s, means, mean);
        sum_up(s, g, zeros, x, mean, sums, products);
        for (int64_t c = 0; c < channels; c++) {
            of_biases[example * channels + c] = sums[c];
            of_weights[example * channels + c] = products[c] * scales[c];
            factor[c] = scales[c] * weight[c];
            sums[c] *= factor[c];
            products[c] *= (double)factor[c] * scales[c] * scales[c];
        }
        /* What reaches a value through its group's mean, and through its group's variance. */
        average_groups(s, sums, offset);
        average_groups(s, products, slope);
        widen(s, factor, factor);
        widen(s, offset, offset);
        widen(s, slope, slope);
        for (int64_t at = 0; at < size; at += width)
            for (int64_t j = 0; j < width; j++)
                of_images[example * size + at + j] = g[at + j] * factor[j] - offset[j] - (x[at + j] - mean[j]) * slope[j];
    }
}
