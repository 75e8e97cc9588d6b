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

// A matrix that begins as zeros. Both of its sizes are rounded up to whole tiles.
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
    for (int64_t n = 0; n < count; n++) {
      x.read(first + n * step, columns_, row(to + n));
      prefetch_next_head(x, first + n * step);
    }
  }

  void write(const Tensor& y, int64_t first, int64_t step, int64_t count) const {
    for (int64_t n = 0; n < count; n++) y.write(first + n * step, columns_, row(n));
  }

  // Takes a tile's worth of the rows of `other` as its columns.
  void transpose(View other, int64_t other_columns) {
    for (int64_t vector = 0; vector * kLanes < other_columns; vector++) {
      for (int part = 0; part < kTileVectors; part++) {
        Floats square[kLanes];
        for (int n = 0; n < kLanes; n++) square[n] = other.row(part * kLanes + n)[vector];
        squad_job::transpose(square);
        for (int n = 0; n < kLanes; n++) row(vector * kLanes + n)[part] = square[n];
      }
    }
  }

 private:
  // Prefetches the next task's columns. The hardware does not predict reads that lie a row apart.
  INLINE void prefetch_next_head(const Tensor& x, int64_t first) const {
    const int64_t size = x.type == Type::kFloat32 ? 4 : 2;
    const uintptr_t next = reinterpret_cast<uintptr_t>(x.data) + (first + columns_) * size;
    for (int64_t n = 0; n < columns_ * size; n += 64) __builtin_prefetch(reinterpret_cast<void*>(next + n), 0, 2);
  }

  const int64_t columns_;
  std::vector<Floats> values_;
};

enum class Result { kReplaces, kAdds };

template <Result kResult, Floats accumulate(Floats, Floats, Floats)>
void multiply_tiles(View a, View b, View out, int64_t rows, int64_t inner, int64_t columns) {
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
          for (int c = 0; c < kTileVectors; c++) sums[r][c] = accumulate(left, right[c], sums[r][c]);
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; r++) {
        for (int c = 0; c < kTileVectors; c++) out.row(first + r)[vector + c] = sums[r][c];
      }
    }
  }
}

#if defined(__AVX512BF16__)
// This instruction takes two bfloat16 in each lane, and adds both of their products to a float32.
INLINE Floats multiply_add_pairs(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
INLINE __m512i to_bfloat16(Floats first, Floats second) { return (__m512i)_mm512_cvtne2ps_pbh(second, first); }

// Rounds a matrix to bfloat16 in `space`, with each two neighbours of a row in one lane.
inline View paired_columns(View x, int64_t rows, int64_t columns, std::vector<Floats>& space) {
  const int64_t vectors = divided_up(columns, 2 * kLanes);
  space.resize(std::max<size_t>(space.size(), rows * vectors));
  Floats* to = space.data();
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t n = 0; n < vectors; n++) *to++ = (Floats)to_bfloat16(x.row(row)[2 * n], x.row(row)[2 * n + 1]);
  }
  return {reinterpret_cast<float*>(space.data()), vectors * kLanes, 1};
}

// Does the same with each two neighbours of a column.
inline View paired_rows(View x, int64_t rows, int64_t columns, std::vector<Floats>& space) {
  const int64_t vectors = rounded_up(columns, kTileColumns) / kLanes;
  const __m512i in_turn = (__m512i)(lane_numbers() * 0x10001 + (kLanes << 16));
  space.resize(std::max<size_t>(space.size(), divided_up(rows, 2) * vectors));
  Floats* to = space.data();
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t n = 0; n < vectors; n++) {
      *to++ = (Floats)_mm512_permutexvar_epi16(in_turn, to_bfloat16(x.row(row)[n], x.row(row + 1)[n]));
    }
  }
  return {reinterpret_cast<float*>(space.data()), vectors * kLanes, 1};
}
#endif

// Multiplies matrices for tensors of one type. For bfloat16, it rounds them to that where the product is then faster.
class Multiplier {
 public:
  explicit Multiplier(Type type) : type_(type) {}

  // Multiplies a [rows, inner] by b [inner, columns], in whole tiles. Only `a` may be a transposed view.
  // After an odd `inner`, one of them must go on with zeros, and the other with finite values.
  template <Result kResult>
  void multiply(View a, View b, View out, int64_t rows, int64_t inner, int64_t columns) {
#if defined(__AVX512BF16__)
    if (type_ == Type::kBfloat16) {
      const View left = a.column_step == 1 ? paired_columns(a, rounded_up(rows, kTileRows), inner, left_)
                                           : paired_rows(a.transposed(), inner, rows, left_).transposed();
      const View right = paired_rows(b, inner, columns, right_);
      return multiply_tiles<kResult, multiply_add_pairs>(left, right, out, rows, divided_up(inner, 2), columns);
    }
#endif
    multiply_tiles<kResult, multiply_add>(a, b, out, rows, inner, columns);
  }

 private:
  [[maybe_unused]] const Type type_;
  std::vector<Floats> left_, right_;
};

}  // namespace squad_job
