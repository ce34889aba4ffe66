// Muon's step for small matrices, each of which one thread takes through in its cache.

#pragma once

#include "numbers.h"
#include "product.h"

// Newton-Schulz on x [rows, columns], in place. The Gram matrix is that of the shorter side.
// `coefficients` is [steps, 3]. Returns the orthogonality error if it `measures`, and else 0.
static float orthogonalize(real* x, index_t rows, index_t columns, index_t steps,
                           const float* coefficients, bool measures) {
  const bool is_tall = rows > columns;
  const index_t side = std::min(rows, columns), length = std::max(rows, columns);
  const Matrix<real> as_stored = rows_of(x, rows, columns, columns);
  const Matrix<real> wide = is_tall ? as_stored.transposed() : as_stored;
  const Buffer<real> gram(side * side), polynomial(side * side), next(rows * columns);
  const Packing for_wide(side, length), for_tall(length, side), left(side, side), right(side, side);
  // Both of these are symmetric, so they are packed the quicker way round.
  const Matrix<real> gram_rows = rows_of(gram.data(), side, side, side);
  const Matrix<real> polynomial_rows = rows_of(polynomial.data(), side, side, side);
  const auto compute_gram = [&] {
    const Operand packed = for_wide.pack(wide);
    multiply(packed, packed, write_to(gram.data(), side));
  };

  for (index_t step = 0; step < steps; step++) {
    const float* triple = coefficients + 3 * step;
    const float a = triple[0], b = triple[1], c = triple[2];
    const real* s = gram;
    real *p = polynomial, *to = next;
    compute_gram();
    multiply(left.as_left(gram_rows), right.pack(gram_rows.transposed()),
             [=](index_t i, index_t j, float square) {
               p[i * side + j] = narrow(b * widen(s[i * side + j]) + c * square);
             });
    multiply(is_tall ? for_tall.as_left(as_stored) : left.as_left(polynomial_rows),
             is_tall ? right.pack(polynomial_rows.transposed()) : for_tall.pack(wide.transposed()),
             [=](index_t i, index_t j, float product) {
               to[i * columns + j] = narrow(a * widen(x[i * columns + j]) + product);
             });
    std::copy_n(to, rows * columns, x);
  }
  if (!measures) return 0;
  compute_gram();
  double squares = 0;
  for (index_t i = 0; i < side; i++) {
    squares += sum_of(side, [&](index_t j) {
      const float difference = widen(gram[i * side + j]) - (int32_t(i) == int32_t(j));
      return difference * difference;
    });
  }
  return std::sqrt(squares / side);
}

// Writes the factor of each row of `x` that NorMuon applies, and updates the rows' running squares.
static void even_out_rows(const real* x, index_t rows, index_t columns, float row_momentum,
                          float* running, float* factors) {
  float before = 0, after = 0;
  for (index_t r = 0; r < rows; r++, x += columns) {
    const float squares = sum_of(columns, [=](index_t c) { return widen(x[c]) * widen(x[c]); });
    running[r] += (1 - row_momentum) * (squares - running[r]);
    factors[r] = 1 / std::sqrt(running[r] + 1e-20f);
    before += squares;
    after += squares * factors[r] * factors[r];
  }
  for (index_t r = 0; r < rows; r++) factors[r] *= std::sqrt(before / (after + 1e-20f));
}

extern "C" {

// Steps `count` matrices. `shapes` is [count, 2], and `scales` has the factor on each one's rate.
// Without NorMuon the `row_squares` are null, and so is `errors` if they are not wanted.
void muon(int threads, index_t count, const int64_t* shapes, const float* scales, float lr,
          float momentum, float weight_decay, float row_momentum, index_t nesterov, index_t steps,
          const float* coefficients, float* const* weights, const float* const* gradients,
          float* const* momenta, float* const* row_squares, float* errors) {
  PARALLEL_FOR for (index_t n = 0; n < count; n++) {
    const index_t rows = shapes[2 * n], columns = shapes[2 * n + 1], size = rows * columns;
    const float* gradient = gradients[n];
    float *weight = weights[n], *buffer = momenta[n];
    const Buffer<real> x(size);
    const Buffer<float> factors(rows);

    const float of_gradient = nesterov ? 1 : 0, of_buffer = nesterov ? momentum : 1;
    const auto direction = [=](index_t i) {
      return of_gradient * gradient[i] + of_buffer * buffer[i];
    };
    const float squares = sum_of(size, [=](index_t i) {
      buffer[i] = momentum * buffer[i] + gradient[i];
      return direction(i) * direction(i);
    });
    const float shrink = 1 / (std::sqrt(squares) + 1e-7f);
    SIMD for (index_t i = 0; i < size; i++) x[i] = narrow(shrink * direction(i));

    const float error = orthogonalize(x, rows, columns, steps, coefficients, errors);
    if (errors) errors[n] = error;
    std::fill_n(factors.data(), rows, 1.f);
    if (row_squares[n]) even_out_rows(x, rows, columns, row_momentum, row_squares[n], factors);
    const float kept = 1 - lr * weight_decay;
    for (index_t r = 0; r < rows; r++) {
      const float rate = lr * scales[n] * factors[r];
      float* row = weight + r * columns;
      const real* update = x + r * columns;
      SIMD for (index_t c = 0; c < columns; c++) row[c] = kept * row[c] - rate * widen(update[c]);
    }
  }
}

}  // extern "C"
