// Small float32 matrices that stay in a core's cache, and their products.
#pragma once

#include <algorithm>

#include "op.h"

namespace squad_job {

// A product is computed in tiles of this many rows and columns, each of which fills half of the registers.
constexpr int kTileRows = kRegisters / 4, kTileVectors = 2, kTileColumns = kTileVectors * kLanes;

struct View {
  float* data;
  int64_t row_step, column_step;

  INLINE float& operator()(int64_t row, int64_t column) const { return data[row * row_step + column * column_step]; }
  INLINE Floats* row(int64_t number) const { return reinterpret_cast<Floats*>(data + number * row_step); }
  INLINE View from_row(int64_t number) const { return {data + number * row_step, row_step, column_step}; }
  INLINE View transposed() const { return {data, column_step, row_step}; }
};

// It begins as zeros, and both of its sizes are rounded up to whole tiles.
class Matrix : public View {
 public:
  Matrix(int64_t rows, int64_t columns)
      : View{nullptr, rounded_up(columns, kTileColumns), 1},
        columns_(columns),
        values_(rounded_up(rows, kTileColumns) * row_step / kLanes) {
    data = reinterpret_cast<float*>(values_.data());
  }
  Matrix(const Matrix&) = delete;

  void clear() { std::fill(values_.begin(), values_.end(), Floats{}); }

  // Copies `count` rows from a tensor, where they begin at `first` and lie `step` apart, to the rows from `to` on.
  void read(const Tensor& x, int64_t first, int64_t step, int64_t count, int64_t to = 0) {
    for (int64_t n = 0; n < count; n++) x.read(first + n * step, columns_, row(to + n));
  }

  void write(const Tensor& y, int64_t first, int64_t step, int64_t count, int64_t from = 0) const {
    for (int64_t n = 0; n < count; n++) y.write(first + n * step, columns_, row(from + n));
  }

  // Takes the first rows of `other` as its columns. It must have one tile's worth of columns.
  void transpose(View other, int64_t rows) {
    for (int64_t n = 0; n < rows; n++) {
      for (int column = 0; column < kTileColumns; column++) data[n * kTileColumns + column] = other(column, n);
    }
  }

 private:
  const int64_t columns_;
  std::vector<Floats> values_;
};

enum class Result { kReplaces, kAdds };

// Multiplies a [rows, inner] by b [inner, columns]. It computes whole tiles, and only `a` may be a transposed view.
template <Result kResult>
void multiply(View a, View b, View out, int64_t rows, int64_t inner, int64_t columns) {
  for (int64_t vector = 0; vector * kLanes < columns; vector += kTileVectors) {
    for (int64_t first = 0; first < rows; first += kTileRows) {
      Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; r++) {
        for (int c = 0; c < kTileVectors; c++) {
          sums[r][c] = kResult == Result::kAdds ? out.row(first + r)[vector + c] : Floats{};
        }
      }
      for (int64_t k = 0; k < inner; k++) {
        const Floats* right = b.row(k) + vector;
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; r++) {
          const Floats left = all(a(first + r, k));
          for (int c = 0; c < kTileVectors; c++) sums[r][c] = multiply_add(left, right[c], sums[r][c]);
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; r++) {
        for (int c = 0; c < kTileVectors; c++) out.row(first + r)[vector + c] = sums[r][c];
      }
    }
  }
}

}  // namespace squad_job
