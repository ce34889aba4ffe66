// The parts of a training step that lie between its matrix products, each as one pass over memory.
//
// Every function has a counterpart in PyTorch, and training/fused/ says what it computes.
// The loops are plain, and `omp simd` lets the compiler turn them into vector instructions.
//
// Arrays are contiguous. `real` is the precision of the matrix products, and all arithmetic is in
// float. No result depends on the number of threads: a weight's gradient is summed in groups of
// GROUP rows, and the caller adds up the groups.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using index_t = int64_t;

#define PARALLEL_FOR _Pragma("omp parallel for schedule(static) num_threads(threads)")
#define SIMD _Pragma("omp simd")

static inline float float_from_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

static inline uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

#if BFLOAT16
using real = uint16_t;  // the upper half of a float
static inline float widen(real x) { return float_from_bits(uint32_t(x) << 16); }
static inline real narrow(float x) { return (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }
#else
using real = float;
static inline float widen(real x) { return x; }
static inline real narrow(float x) { return x; }
#endif

// Returns e^x as 2^n e^r, with a Taylor series for the small rest r. std::exp is not vectorised.
// The limits keep later products from being subnormal, which is slow. A NaN stays a NaN.
static inline float exponential(float x) {
  x = x < -60.f ? -60.f : x > 60.f ? 60.f : x;
  const float rounder = 12582912.f;  // adding 1.5 * 2^23 leaves a whole number in the low bits
  const float shifted = x * 1.44269504f + rounder;
  const float n = shifted - rounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  const float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * float_from_bits((bits_of(shifted) + 127) << 23);
}

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Replaces `row` by e^(row - its maximum), and returns the sum.
static inline float exponentiate(float* row, index_t size) {
  float highest = -INFINITY, total = 0;
#pragma omp simd reduction(max : highest)
  for (index_t i = 0; i < size; i++) highest = row[i] > highest ? row[i] : highest;
#pragma omp simd reduction(+ : total)
  for (index_t i = 0; i < size; i++) {
    row[i] = exponential(row[i] - highest);
    total += row[i];
  }
  return total;
}

// Writes the factors by which dropout multiplies one position, as model/dropout.py defines them.
static inline void dropout_factors(float* factors, const int32_t* keys, index_t row, index_t time,
                                   index_t width) {
  if (!keys) {
    std::fill_n(factors, width, 1.f);
    return;
  }
  const int32_t range = 1 << 15;
  const int32_t* own = keys + row / time * (1 + time + width);
  const int32_t threshold = own[0], position = own[1 + row % time] | 1;
  const float kept = float(range) / (range - threshold);
  SIMD for (index_t c = 0; c < width; c++)
    factors[c] = (position * own[1 + time + c] & (range - 1)) >= threshold ? kept : 0;
}

extern "C" {

// ---- sum = x + dropout(branch), and normed = RMSNorm(sum). Each is [rows, width].

void add_and_norm(int threads, index_t rows, index_t time, index_t width, float eps,
                  const float* x, const real* branch, const int32_t* keys, const float* weight,
                  float* sum, real* normed, float* inverse_rms) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const index_t at = row * width;
    float factors[width], squares = 0;
    dropout_factors(factors, keys, row, time, width);
#pragma omp simd reduction(+ : squares)
    for (index_t c = 0; c < width; c++) {
      sum[at + c] = x[at + c] + factors[c] * widen(branch[at + c]);
      squares += sum[at + c] * sum[at + c];
    }
    const float scale = inverse_rms[row] = 1 / std::sqrt(squares / width + eps);
    SIMD for (index_t c = 0; c < width; c++)
      normed[at + c] = narrow(sum[at + c] * scale * weight[c]);
  }
}

void add_and_norm_backward(int threads, index_t rows, index_t time, index_t width,
                           const float* sum, const float* inverse_rms, const int32_t* keys,
                           const float* weight, const float* d_sum, const real* d_normed,
                           float* d_x, real* d_branch, float* d_weight_by_group) {
  PARALLEL_FOR for (index_t first = 0; first < rows; first += GROUP) {
    float* d_weight = d_weight_by_group + first / GROUP * width;
    for (index_t row = first; row < std::min(rows, first + GROUP); row++) {
      const index_t at = row * width;
      const float scale = inverse_rms[row];
      float factors[width], along_sum = 0;
      dropout_factors(factors, keys, row, time, width);
#pragma omp simd reduction(+ : along_sum)
      for (index_t c = 0; c < width; c++) {
        const float product = widen(d_normed[at + c]) * sum[at + c] * scale;
        d_weight[c] += product;
        along_sum += product * weight[c];
      }
      along_sum *= scale / width;
      SIMD for (index_t c = 0; c < width; c++) {
        const float through_norm = widen(d_normed[at + c]) * weight[c] - sum[at + c] * along_sum;
        d_x[at + c] = d_sum[at + c] + scale * through_norm;
        d_branch[at + c] = narrow(factors[c] * d_x[at + c]);
      }
    }
  }
}

// ---- out = silu(gate) * up. A row of `both` holds the gate and then up.

void swiglu(int threads, index_t rows, index_t width, const real* both, real* out) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const real *gate = both + 2 * row * width, *up = gate + width;
    SIMD for (index_t c = 0; c < width; c++)
      out[row * width + c] = narrow(widen(gate[c]) * sigmoid(widen(gate[c])) * widen(up[c]));
  }
}

void swiglu_backward(int threads, index_t rows, index_t width, const real* both, const real* d_out,
                     real* d_both) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const index_t gate = 2 * row * width, up = gate + width;
    SIMD for (index_t c = 0; c < width; c++) {
      const float x = widen(both[gate + c]), open = sigmoid(x), d = widen(d_out[row * width + c]);
      d_both[gate + c] = narrow(d * widen(both[up + c]) * open * (1 + x * (1 - open)));
      d_both[up + c] = narrow(d * x * open);
    }
  }
}

// ---- out = out_gate * convolution(in_gate * value). A row of `parts` holds in_gate, out_gate and
// value. `taps` is [3, width], with the oldest position first.

void gated_convolution(int threads, index_t rows, index_t time, index_t width, const real* parts,
                       const float* taps, real* out) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    float mixed[width];
    std::fill_n(mixed, width, 0.f);
    for (index_t age = 0; age <= std::min<index_t>(2, row % time); age++) {
      const real *in_gate = parts + 3 * (row - age) * width, *value = in_gate + 2 * width;
      SIMD for (index_t c = 0; c < width; c++)
        mixed[c] += taps[(2 - age) * width + c] * widen(in_gate[c]) * widen(value[c]);
    }
    const real* out_gate = parts + (3 * row + 1) * width;
    SIMD for (index_t c = 0; c < width; c++)
      out[row * width + c] = narrow(widen(out_gate[c]) * mixed[c]);
  }
}

void gated_convolution_backward(int threads, index_t rows, index_t time, index_t width,
                                const real* parts, const float* taps, const real* d_out,
                                real* d_parts, float* d_taps_by_group) {
  PARALLEL_FOR for (index_t first = 0; first < rows; first += GROUP) {
    float* d_taps = d_taps_by_group + first / GROUP * 3 * width;
    for (index_t row = first; row < std::min(rows, first + GROUP); row++) {
      const index_t in_gate = 3 * row * width, out_gate = in_gate + width, value = out_gate + width;
      float mixed[width], d_gated[width];
      std::fill_n(mixed, width, 0.f);
      std::fill_n(d_gated, width, 0.f);
      for (index_t age = 0; age <= 2; age++) {
        const index_t tap = (2 - age) * width, away = 3 * age * width;
        if (row % time >= age) {  // this position reads an earlier one
          SIMD for (index_t c = 0; c < width; c++) {
            const float gated = widen(parts[in_gate - away + c]) * widen(parts[value - away + c]);
            mixed[c] += taps[tap + c] * gated;
            d_taps[tap + c] += gated * widen(parts[out_gate + c]) * widen(d_out[row * width + c]);
          }
        }
        if (row % time + age < time) {  // a later position reads this one
          const real* d_later = d_out + (row + age) * width;
          SIMD for (index_t c = 0; c < width; c++)
            d_gated[c] += taps[tap + c] * widen(parts[out_gate + away + c]) * widen(d_later[c]);
        }
      }
      SIMD for (index_t c = 0; c < width; c++) {
        d_parts[in_gate + c] = narrow(d_gated[c] * widen(parts[value + c]));
        d_parts[out_gate + c] = narrow(mixed[c] * widen(d_out[row * width + c]));
        d_parts[value + c] = narrow(d_gated[c] * widen(parts[in_gate + c]));
      }
    }
  }
}

// ---- out = RoPE(RMSNorm(x)) for each head. Without a weight there is no norm. `x` is
// [rows, heads, size], `out` [batch, heads, time, size], and `rope` [2, time, size / 2].

void norm_and_rotate(int threads, index_t rows, index_t time, index_t heads, index_t size,
                     float eps, const real* x, const float* weight, const float* rope, real* out,
                     float* inverse_rms) {
  const index_t half = size / 2;
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const float *cos = rope + row % time * half, *sin = cos + time * half;
    for (index_t head = 0; head < heads; head++) {
      const real* from = x + (row * heads + head) * size;
      real* to = out + ((row / time * heads + head) * time + row % time) * size;
      float normed[size], squares = 0;
#pragma omp simd reduction(+ : squares)
      for (index_t c = 0; c < size; c++) {
        normed[c] = widen(from[c]);
        squares += normed[c] * normed[c];
      }
      if (weight) {
        const float scale = inverse_rms[row * heads + head] = 1 / std::sqrt(squares / size + eps);
        SIMD for (index_t c = 0; c < size; c++) normed[c] *= scale * weight[c];
      }
      SIMD for (index_t c = 0; c < half; c++) {
        to[c] = narrow(normed[c] * cos[c] - normed[half + c] * sin[c]);
        to[half + c] = narrow(normed[half + c] * cos[c] + normed[c] * sin[c]);
      }
    }
  }
}

void norm_and_rotate_backward(int threads, index_t rows, index_t time, index_t heads, index_t size,
                              const real* x, const float* weight, const float* rope,
                              const float* inverse_rms, const real* d_out, real* d_x,
                              float* d_weight_by_group) {
  const index_t half = size / 2;
  PARALLEL_FOR for (index_t first = 0; first < rows; first += GROUP) {
    float* d_weight = d_weight_by_group + first / GROUP * size;
    for (index_t row = first; row < std::min(rows, first + GROUP); row++) {
      const float *cos = rope + row % time * half, *sin = cos + time * half;
      for (index_t head = 0; head < heads; head++) {
        const index_t at = (row * heads + head) * size;
        const real* d = d_out + ((row / time * heads + head) * time + row % time) * size;
        float unrotated[size];
        SIMD for (index_t c = 0; c < half; c++) {
          unrotated[c] = widen(d[c]) * cos[c] + widen(d[half + c]) * sin[c];
          unrotated[half + c] = widen(d[half + c]) * cos[c] - widen(d[c]) * sin[c];
        }
        if (weight) {
          const float scale = inverse_rms[row * heads + head];
          float along_x = 0;
#pragma omp simd reduction(+ : along_x)
          for (index_t c = 0; c < size; c++) {
            const float product = unrotated[c] * widen(x[at + c]) * scale;
            d_weight[c] += product;
            along_x += product * weight[c];
          }
          along_x *= scale / size;
          SIMD for (index_t c = 0; c < size; c++)
            unrotated[c] = scale * (unrotated[c] * weight[c] - widen(x[at + c]) * along_x);
        }
        SIMD for (index_t c = 0; c < size; c++) d_x[at + c] = narrow(unrotated[c]);
      }
    }
  }
}

// ---- Causal attention's softmax, in place, on [rows / queries, queries, keys]. The queries are
// the last positions of the keys.

void causal_softmax(int threads, index_t rows, index_t queries, index_t keys, float scale,
                    real* scores) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const int32_t visible = keys - queries + row % queries + 1;
    real* own = scores + row * keys;
    float odds[keys];
    SIMD for (int32_t k = 0; k < int32_t(keys); k++) {
      const float score = scale * widen(own[k]);
      odds[k] = k < visible ? score : -INFINITY;
    }
    const float share = 1 / exponentiate(odds, keys);
    SIMD for (int32_t k = 0; k < int32_t(keys); k++) {
      const float weight = odds[k] * share;
      own[k] = narrow(k < visible ? weight : 0);
    }
  }
}

// Turns the gradient of the weights into that of the scores, in place.
void softmax_backward(int threads, index_t rows, index_t keys, float scale, const real* weights,
                      real* gradient) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const real* weight = weights + row * keys;
    real* d = gradient + row * keys;
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (index_t k = 0; k < keys; k++) mean += widen(weight[k]) * widen(d[k]);
    SIMD for (index_t k = 0; k < keys; k++)
      d[k] = narrow(scale * widen(weight[k]) * (widen(d[k]) - mean));
  }
}

// ---- Cross-entropy. Replaces `logits` [rows, size] by their gradient, and writes each row's loss
// for its first target. `targets` and `weights` are [rows, count], and `offsets` is [size].

void cross_entropy(int threads, index_t rows, index_t size, index_t count, const float* offsets,
                   const int64_t* targets, const float* weights, real* logits, float* scratch,
                   float* losses) {
  PARALLEL_FOR for (index_t part = 0; part < threads; part++) {
    float* odds = scratch + part * size;  // a large vocabulary would overflow the stack
    for (index_t row = part * rows / threads; row < (part + 1) * rows / threads; row++) {
      real* own = logits + row * size;
      const int64_t* target = targets + row * count;
      const float* weight = weights + row * count;
      SIMD for (index_t v = 0; v < size; v++) odds[v] = widen(own[v]) + offsets[v];
      const float total = exponentiate(odds, size);
      losses[row] = std::log(total / odds[target[0]]);
      float mass = 0;
      for (index_t t = 0; t < count; t++) mass += weight[t];
      const float share = mass / total;
      SIMD for (index_t v = 0; v < size; v++) odds[v] *= share;
      for (index_t t = 0; t < count; t++) odds[target[t]] -= weight[t];
      SIMD for (index_t v = 0; v < size; v++) own[v] = narrow(odds[v]);
    }
  }
}

// ---- The logarithm of each row's sum of exponentials, for scoring. `logits` is [rows, size].

void log_sum_exp(int threads, index_t rows, index_t size, const real* logits, float* results) {
  PARALLEL_FOR for (index_t row = 0; row < rows; row++) {
    const real* own = logits + row * size;
    float highest = -INFINITY, total = 0;
#pragma omp simd reduction(max : highest)
    for (index_t v = 0; v < size; v++) highest = widen(own[v]) > highest ? widen(own[v]) : highest;
#pragma omp simd reduction(+ : total)
    for (index_t v = 0; v < size; v++) total += exponential(widen(own[v]) - highest);
    results[row] = highest + std::log(total);
  }
}

}  // extern "C"
