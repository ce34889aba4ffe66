// RMSNorm, for `rows` rows of `width`.

#pragma once

#include "numbers.h"

template <class T>
static inline float inverse_rms(const T* x, index_t width, float eps) {
  const float squares = sum_of(width, [=](index_t c) { return widen(x[c]) * widen(x[c]); });
  return 1 / std::sqrt(squares / width + eps);
}

static void normalize(index_t rows, index_t width, float eps, const float* x, const float* weight,
                      real* out) {
  for (index_t row = 0; row < rows; row++, x += width, out += width) {
    const float scale = inverse_rms(x, width, eps);
    SIMD for (index_t c = 0; c < width; c++) out[c] = narrow(x[c] * scale * weight[c]);
  }
}

// Adds to `d_x` and to `d_weight`.
template <class T, class U>
static void normalize_backward(index_t rows, index_t width, float eps, const T* x,
                               const float* weight, const U* d_out, float* d_x, float* d_weight) {
  for (index_t row = 0; row < rows; row++, x += width, d_out += width, d_x += width) {
    const float scale = inverse_rms(x, width, eps);
    const float along_x = scale / width * sum_of(width, [=](index_t c) {
      const float product = widen(d_out[c]) * widen(x[c]) * scale;
      d_weight[c] += product;
      return product * weight[c];
    });
    SIMD for (index_t c = 0; c < width; c++)
      d_x[c] += scale * (widen(d_out[c]) * weight[c] - widen(x[c]) * along_x);
  }
}
