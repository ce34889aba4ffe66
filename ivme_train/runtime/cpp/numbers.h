// The number formats, the exponential and the scratch memory that all kernels use.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>

#ifdef _OPENMP
#include <omp.h>
static inline int team_size() { return omp_get_num_threads(); }
#else
static inline int team_size() { return 1; }
#endif

using index_t = int64_t;

// Most loops are plain, and `omp simd` lets the compiler turn them into vector instructions.
#define SIMD _Pragma("omp simd")
// Tasks go to whichever thread is free, because cores differ in speed.
#define PARALLEL_FOR _Pragma("omp parallel for schedule(dynamic) num_threads(threads)")
// The threads that are running already share this loop, and then wait for each other.
#define SHARED_FOR _Pragma("omp for schedule(dynamic)")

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

static inline float widen(float x) { return x; }

#if BFLOAT16
using real = uint16_t;  // the upper half of a float
static inline float widen(real x) { return float_from_bits(uint32_t(x) << 16); }
// Returns x with its nearest bf16 in the upper half of the bits.
static inline uint32_t rounded(float x) { return bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1); }
static inline real narrow(float x) { return rounded(x) >> 16; }
static inline void assign(real& to, float x) { to = narrow(x); }
#else
using real = float;
static inline real narrow(float x) { return x; }
#endif

static inline void assign(float& to, float x) { to = x; }

static inline index_t ceil_div(index_t size, index_t part) { return (size + part - 1) / part; }

// Returns e^x as 2^n e^r, with a Taylor series for the small rest r. std::exp is not vectorised.
// The lower limit keeps later products from being subnormal, which is slow. A NaN stays a NaN.
static inline float exponential(float x) {
  x = x < -60.f ? -60.f : x;
  x = x > 60.f ? 60.f : x;
  const float rounder = 12582912.f;  // adding 1.5 * 2^23 leaves a whole number in the low bits
  const float shifted = x * 1.44269504f + rounder;
  const float n = shifted - rounder;
#if BFLOAT16  // whose rounding is 50 times the error of this shorter series
  const float r = x - n * 0.693147181f;
  const float tail = 1 / 6.f + r * (1 / 24.f);
#else
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  const float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
#endif
  return (1 + r * (1 + r * (0.5f + r * tail))) * float_from_bits((bits_of(shifted) + 127) << 23);
}

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Combines term(0) to term(size - 1) in 32 lanes, and then the lanes in pairs. A compiler's own
// reduction ends with a chain of single steps, which takes longer than a short row.
template <class Term, class Combine>
__attribute__((always_inline)) static inline float reduce(index_t size, float start, Term term,
                                                          Combine combine) {
  float lanes[32];
  SIMD for (int i = 0; i < 32; i++) lanes[i] = start;
  index_t first = 0;
  for (; first + 32 <= size; first += 32) {
    SIMD for (int i = 0; i < 32; i++) lanes[i] = combine(lanes[i], term(first + i));
  }
  SIMD for (int i = 0; i < 16; i++) lanes[i] = combine(lanes[i], lanes[16 + i]);
  SIMD for (int i = 0; i < 8; i++) lanes[i] = combine(lanes[i], lanes[8 + i]);
  SIMD for (int i = 0; i < 4; i++) lanes[i] = combine(lanes[i], lanes[4 + i]);
  float result = combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
  for (; first < size; first++) result = combine(result, term(first));
  return result;
}

template <class Term>
static inline float sum_of(index_t size, Term term) {
  return reduce(size, 0, term, [](float a, float b) { return a + b; });
}

template <class Term>
static inline float highest_of(index_t size, Term term) {
  return reduce(size, -INFINITY, term, [](float a, float b) { return a > b ? a : b; });
}

// An array that lives until the end of its scope. It starts at a cache line, without values.
template <class T>
class Buffer {
 public:
  explicit Buffer(index_t size) : data_(static_cast<T*>(operator new(size * sizeof(T), LINE))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, LINE); }
  operator T*() const { return data_; }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t LINE{64};
  T* data_;
};

// A small weight's gradient, summed in fixed parts so that the number of threads changes no bit.
class PartialSums {
 public:
  PartialSums(index_t parts, index_t size) : parts_(parts), size_(size), sums_(parts * size) {
    std::fill_n(sums_.data(), parts * size, 0.f);
  }
  float* part(index_t index) const { return sums_ + index * size_; }

  // Adds all parts to `total`, unless that is null.
  void add_to(float* total) const {
    for (index_t index = 0; total && index < parts_; index++) {
      SIMD for (index_t i = 0; i < size_; i++) total[i] += part(index)[i];
    }
  }

 private:
  index_t parts_, size_;
  Buffer<float> sums_;
};

// Where each row of a batch is in its sequence. Without `given`, every `time` rows are one.
struct Positions {
  const int64_t* given;
  index_t time;

  index_t of(index_t row) const {
    return given ? std::min<index_t>(given[row], row % time) : row % time;
  }
};

constexpr index_t BLOCK_ROWS = 64;

// Has the running threads call work(first, count) for each block of rows.
template <class Work>
static void share_blocks(index_t rows, Work work) {
  SHARED_FOR for (index_t first = 0; first < rows; first += BLOCK_ROWS)
    work(first, std::min(BLOCK_ROWS, rows - first));
}
