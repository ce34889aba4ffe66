// The matrix product. At a small model's sizes, a library's call spends as long on setting up and
// copying as on the arithmetic, and it cannot be part of a larger kernel.
//
// Both operands are seen as `items` vectors of `depth` numbers, and the product holds the dot
// product of each pair. A tile of it stays in registers while the depth goes by. The operands are
// read in words of 32 bits: one float, or two bf16 that follow each other in depth.

#pragma once

#include "numbers.h"

#if BFLOAT16 && defined(__AVX512BF16__)
#include <immintrin.h>
#endif

// A tile has two vectors for each of its rows, and as many rows as the registers allow.
#if defined(__AVX512F__)
constexpr index_t LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX__)
constexpr index_t LANES = 8, TILE_ROWS = 6;
#else
constexpr index_t LANES = 4, TILE_ROWS = 6;
#endif
constexpr index_t PANEL = 2 * LANES;  // a tile's columns
constexpr index_t PER_WORD = 4 / sizeof(real);

typedef uint32_t __attribute__((may_alias, aligned(2))) word;
typedef uint32_t __attribute__((vector_size(4 * LANES), may_alias)) word_vector;
typedef float __attribute__((vector_size(4 * LANES), may_alias)) float_vector;

static inline float_vector multiply_add(float_vector sum, word_vector a, word_vector b) {
#if !BFLOAT16
  return sum + (float_vector)a * (float_vector)b;
#elif defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum += (float_vector)(a << 16) * (float_vector)(b << 16);
  return sum + (float_vector)(a & 0xffff0000u) * (float_vector)(b & 0xffff0000u);
#endif
}

// Returns the word for a number and the next in depth. A word of one float has no room for that.
#if BFLOAT16
static inline uint32_t word_of(real x, real next) { return x | uint32_t(next) << 16; }
static inline uint32_t word_of(float x, float next) {
  return rounded(x) >> 16 | (rounded(next) & 0xffff0000u);
}
#else
static inline uint32_t word_of(float x, float) { return bits_of(x); }
#endif

static inline index_t words_for(index_t depth) { return ceil_div(depth, PER_WORD); }

// An operand as it lies in memory. One of its strides is 1.
template <class T>
struct Matrix {
  const T* data;
  index_t items, depth, item_stride, depth_stride;

  Matrix transposed() const { return {data, depth, items, depth_stride, item_stride}; }
};

// Returns the matrix whose items are rows that lie `stride` apart.
template <class T>
static Matrix<T> rows_of(const T* data, index_t rows, index_t columns, index_t stride) {
  return {data, rows, columns, stride, 1};
}

// An operand as the tiles read it, with its items in panels of PANEL. Strides count words.
struct Operand {
  const word* data;
  index_t items, words, panel_stride, item_stride, word_stride;

  const word* item(index_t i) const {
    return data + i / PANEL * panel_stride + i % PANEL * item_stride;
  }
  // Returns up to `count` items from `first` on, which starts a panel.
  Operand some_items(index_t first, index_t count) const {
    const index_t taken = std::min(count, items - first);
    return {item(first), taken, words, panel_stride, item_stride, word_stride};
  }
};

// Memory for packed operands. In a panel, the items' words of one depth lie side by side.
class Packing {
 public:
  Packing(index_t items, index_t depth)
      : words_(ceil_div(items, PANEL) * PANEL * words_for(depth)) {}

  // Returns the matrix as an operand, which lasts until this memory is used again.
  template <class T>
  Operand pack(Matrix<T> matrix) const {
    const Operand packed = layout(matrix.items, matrix.depth);
    for (index_t word = 0; word < packed.words; word += STRIP) pack_strip(matrix, word);
    return packed;
  }

  // Does the same with all the running threads.
  template <class T>
  Operand pack_together(Matrix<T> matrix) const {
    const Operand packed = layout(matrix.items, matrix.depth);
    SHARED_FOR for (index_t word = 0; word < packed.words; word += STRIP) pack_strip(matrix, word);
    return packed;
  }

  // Returns a left operand, which needs no copy if its depth is whole words in a row.
  Operand as_left(Matrix<real> matrix) const {
    const bool is_in_words = matrix.depth % PER_WORD == 0 && matrix.item_stride % PER_WORD == 0;
    return matrix.depth_stride == 1 && is_in_words ? in_place(matrix) : pack(matrix);
  }

  // Returns rows that start at whole words. If their depth is odd, a zero must follow each.
  static Operand in_place(Matrix<real> matrix) {
    const index_t stride = matrix.item_stride / PER_WORD;
    const word* data = reinterpret_cast<const word*>(matrix.data);
    return {data, matrix.items, words_for(matrix.depth), PANEL * stride, stride, 1};
  }

 private:
  Operand layout(index_t items, index_t depth) const {
    const word* data = reinterpret_cast<const word*>(words_.data());
    return {data, items, words_for(depth), PANEL * words_for(depth), 1, PANEL};
  }

  static constexpr index_t STRIP = 16;  // the words of a cache line

  // Packs STRIP words of every item, from `first` on. What lies beyond the matrix is zero.
  template <class T>
  __attribute__((noinline)) void pack_strip(Matrix<T> m, index_t first) const {
    const index_t words = words_for(m.depth), count = std::min(STRIP, words - first);
    const index_t next = (PER_WORD - 1) * m.depth_stride;
    for (index_t item = 0; item < m.items; item += PANEL) {
      uint32_t* to = words_ + item * words + first * PANEL;
      const T* from = m.data + item * m.item_stride + first * PER_WORD * m.depth_stride;
      const bool is_whole = item + PANEL <= m.items && (first + STRIP) * PER_WORD <= m.depth;
      if (is_whole && m.item_stride == 1) {
        for (index_t w = 0; w < STRIP; w++) {
          const T* row = from + w * PER_WORD * m.depth_stride;
          const T* in_next_strip = row + STRIP * PER_WORD * m.depth_stride;
          __builtin_prefetch(in_next_strip, 0, 2);
          __builtin_prefetch(in_next_strip + next, 0, 2);
          SIMD for (index_t i = 0; i < PANEL; i++)
            to[w * PANEL + i] = word_of(row[i], row[next + i]);
        }
      } else if (is_whole) {
        alignas(64) uint32_t by_item[PANEL * STRIP];
        for (index_t i = 0; i < PANEL; i++) {
          const T* row = from + i * m.item_stride;
          SIMD for (index_t w = 0; w < STRIP; w++)
            by_item[i * STRIP + w] = word_of(row[w * PER_WORD], row[(w + 1) * PER_WORD - 1]);
        }
        transpose(by_item, to);
      } else {
        std::fill_n(to, count * PANEL, 0);
        for (index_t w = 0; w < count; w++) {
          const bool has_next = (first + w + 1) * PER_WORD <= m.depth;
          for (index_t i = 0; i < std::min(PANEL, m.items - item); i++) {
            const T* x = from + i * m.item_stride + w * PER_WORD * m.depth_stride;
            to[w * PANEL + i] = word_of(*x, has_next ? x[next] : T(0));
          }
        }
      }
    }
  }

  // Turns [PANEL, STRIP] into [STRIP, PANEL], and spoils `from`. Putting the even places before the
  // odd ones moves the lowest bit of each index to the top, and STRIP has four bits.
  static void transpose(uint32_t* from, uint32_t* to) {
    alignas(64) uint32_t between[PANEL * STRIP];
    evens_then_odds(from, between);
    evens_then_odds(between, from);
    evens_then_odds(from, between);
    evens_then_odds(between, to);
  }

  static void evens_then_odds(const uint32_t* from, uint32_t* to) {
    constexpr index_t half = PANEL * STRIP / 2;
    SIMD for (index_t i = 0; i < half; i++) {
      to[i] = from[2 * i];
      to[half + i] = from[2 * i + 1];
    }
  }

  Buffer<uint32_t> words_;
};

// Writes the dot products of TILE_ROWS items of `left`, from `row` on, with a packed panel.
__attribute__((noinline)) static void multiply_tile(const Operand& left, index_t row,
                                                    const word* panel, float* tile) {
  const word* items[TILE_ROWS];
  for (index_t r = 0; r < TILE_ROWS; r++) items[r] = left.item(std::min(row + r, left.items - 1));
  const word_vector* right = reinterpret_cast<const word_vector*>(panel);
  const index_t stride = left.word_stride, end = left.words * stride;
  float_vector sums[TILE_ROWS][2] = {};
  for (index_t at = 0; at < end; at += stride, right += 2) {
#pragma GCC unroll 8
    for (index_t r = 0; r < TILE_ROWS; r++) {
      const word_vector repeated = word_vector{} + items[r][at];
      sums[r][0] = multiply_add(sums[r][0], repeated, right[0]);
      sums[r][1] = multiply_add(sums[r][1], repeated, right[1]);
    }
  }
#pragma GCC unroll 8
  for (index_t r = 0; r < TILE_ROWS; r++) {
    reinterpret_cast<float_vector*>(tile)[2 * r] = sums[r][0];
    reinterpret_cast<float_vector*>(tile)[2 * r + 1] = sums[r][1];
  }
}

// Calls write(row, column, value) with the dot product of each item of `left` and of `right`.
// `right` is packed, and has at least the words of `left`.
template <class Write>
__attribute__((noinline)) static void multiply(Operand left, Operand right, Write write) {
  alignas(64) float tile[TILE_ROWS * PANEL];
  for (index_t column = 0; column < right.items; column += PANEL) {
    const index_t columns = std::min(PANEL, right.items - column);
    for (index_t row = 0; row < left.items; row += TILE_ROWS) {
      multiply_tile(left, row, right.item(column), tile);
      for (index_t r = 0; r < std::min(TILE_ROWS, left.items - row); r++) {
        const float* sums = tile + r * PANEL;
        if (columns == PANEL) {  // a length that the compiler knows
          SIMD for (index_t c = 0; c < PANEL; c++) write(row + r, column + c, sums[c]);
        } else {
          for (index_t c = 0; c < columns; c++) write(row + r, column + c, sums[c]);
        }
      }
    }
  }
}

// These two are the usual ways to write a product, to rows that lie `stride` apart.
template <class T>
static auto write_to(T* out, index_t stride) {
  return [=](index_t row, index_t column, float x) { assign(out[row * stride + column], x); };
}

static auto add_to(float* out, index_t stride) {
  return [=](index_t row, index_t column, float x) { out[row * stride + column] += x; };
}

// Has the running threads add d_out^T x, summed over `rows`, to a gradient [outputs, inputs].
// `gradient_rows` has the address of each of its rows, or null for one that is not wanted. The
// threads do not wait for each other afterwards.
static void add_weight_gradient(index_t rows, index_t inputs, index_t outputs, const real* x,
                                const real* d_out, float* const* gradient_rows) {
  // A task is a range of the gradient's rows. It takes the tokens in parts that fit its cache.
  constexpr index_t TOKENS = 256;
  const index_t most = std::clamp<index_t>(outputs / (2 * team_size()) / 64 * 64, 64, 256);
  const Packing for_x(inputs, TOKENS), for_d_out(most, TOKENS);
  const Buffer<float> unwanted(inputs);
  const Buffer<float*> targets(most);
  std::fill_n(unwanted.data(), inputs, 0.f);
#pragma omp for schedule(dynamic) nowait
  for (index_t first = 0; first < outputs; first += most) {
    const index_t count = std::min(most, outputs - first);
    float* const* own = gradient_rows + first;
    if (std::count(own, own + count, nullptr) == count) continue;
    float** to = targets;
    for (index_t r = 0; r < count; r++) to[r] = own[r] ? own[r] : unwanted.data();
    for (index_t row = 0; row < rows; row += TOKENS) {
      const index_t tokens = std::min(TOKENS, rows - row);
      const Matrix<real> left = rows_of(d_out + row * outputs + first, tokens, count, outputs);
      const Matrix<real> right = rows_of(x + row * inputs, tokens, inputs, inputs);
      const Operand a = for_d_out.pack(left.transposed()), b = for_x.pack(right.transposed());
      for (index_t r = 0; r < count; r += BLOCK_ROWS) {
        multiply(a.some_items(r, BLOCK_ROWS), b,
                 [=](index_t i, index_t c, float sum) { to[r + i][c] += sum; });
      }
    }
  }
}
