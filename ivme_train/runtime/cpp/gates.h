// SwiGLU and the gated convolution, each as one pass over a block of rows.

#pragma once

#include "numbers.h"

// ---- out = silu(gate) * up. A row of `both` holds the gate and then up.

static void swiglu(index_t rows, index_t width, const real* both, real* out) {
  for (index_t row = 0; row < rows; row++) {
    const real *gate = both + 2 * row * width, *up = gate + width;
    SIMD for (index_t c = 0; c < width; c++)
      out[row * width + c] = narrow(widen(gate[c]) * sigmoid(widen(gate[c])) * widen(up[c]));
  }
}

static void swiglu_backward(index_t rows, index_t width, const real* both, const real* d_out,
                            real* d_both) {
  for (index_t row = 0; row < rows; row++) {
    const index_t gate = 2 * row * width, up = gate + width;
    SIMD for (index_t c = 0; c < width; c++) {
      const float x = widen(both[gate + c]), open = sigmoid(x), d = widen(d_out[row * width + c]);
      d_both[gate + c] = narrow(d * widen(both[up + c]) * open * (1 + x * (1 - open)));
      d_both[up + c] = narrow(d * x * open);
    }
  }
}

// ---- out = out_gate * convolution(in_gate * value), for `count` rows from `first` on. A row of
// `parts` holds in_gate, out_gate and value. `taps` is [3, width], with the oldest position first.

// Reads in_gate * value at a row and at the two before it. Before the sequence, they are zero.
struct Window {
  const real* rows[3];
  float is_inside[3];
  index_t width;

  Window(const real* parts, index_t row, index_t position, index_t width) : width(width) {
    for (index_t age = 0; age < 3; age++) {
      is_inside[age] = position >= age;
      rows[age] = parts + 3 * width * (is_inside[age] ? row - age : row);
    }
  }
  float at(index_t age, index_t c) const {
    return is_inside[age] * widen(rows[age][c]) * widen(rows[age][2 * width + c]);
  }
  float convolved(const float* taps, index_t c) const {
    return taps[c] * at(2, c) + taps[width + c] * at(1, c) + taps[2 * width + c] * at(0, c);
  }
};

static void gated_convolution(index_t first, index_t count, Positions positions, index_t width,
                              const real* parts, const float* taps, real* out) {
  for (index_t row = first; row < first + count; row++) {
    const Window window(parts, row, positions.of(row), width);
    const real* out_gate = parts + (3 * row + 1) * width;
    SIMD for (index_t c = 0; c < width; c++)
      out[row * width + c] = narrow(widen(out_gate[c]) * window.convolved(taps, c));
  }
}

static void gated_convolution_backward(index_t first, index_t count, Positions positions,
                                       index_t width, const real* parts, const float* taps,
                                       const real* d_out, real* d_parts, float* d_taps) {
  for (index_t row = first; row < first + count; row++) {
    const Window window(parts, row, positions.of(row), width);
    const index_t in_gate = 3 * row * width, out_gate = in_gate + width, value = out_gate + width;
    index_t left = 0;  // the later rows of the sequence that read this one
    while (left < 2 && (row + left + 1) % positions.time && positions.of(row + left + 1)) left++;
    const auto d_convolved = [=](index_t later, index_t c) {
      return widen(parts[(3 * later + 1) * width + c]) * widen(d_out[later * width + c]);
    };
    const index_t next = row + (left > 0), last = row + left;
    const float has_next = left > 0, has_last = left > 1;
    SIMD for (index_t c = 0; c < width; c++) {
      const float d_now = d_convolved(row, c);
      const float d_gated = taps[2 * width + c] * d_now +
                            taps[width + c] * has_next * d_convolved(next, c) +
                            taps[c] * has_last * d_convolved(last, c);
      const float d_gate = window.convolved(taps, c) * widen(d_out[row * width + c]);
      d_taps[c] += d_now * window.at(2, c);
      d_taps[width + c] += d_now * window.at(1, c);
      d_taps[2 * width + c] += d_now * window.at(0, c);
      d_parts[in_gate + c] = narrow(d_gated * widen(parts[value + c]));
      d_parts[out_gate + c] = narrow(d_gate);
      d_parts[value + c] = narrow(d_gated * widen(parts[in_gate + c]));
    }
  }
}
