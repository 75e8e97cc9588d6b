// Dense products. oneDNN computes them, one tile on one thread.
//
// TensorFlow's own op spreads every product over all of its threads, which is slower where lanes run side by side.
#include <algorithm>
#include <memory>

#include "op.h"

namespace squad_job {
namespace {

constexpr int64_t kRowStep = 8, kColumnStep = 48;         // oneDNN's kernels are fastest on multiples of these.
constexpr int64_t kLeastSide = 96, kLeastWork = 1 << 19;  // the smallest tile that is worth a thread
constexpr int64_t kMostToRound = 1 << 19;  // results in a tile, which stay in a core's cache until they are rounded

struct Range {
  int64_t first, size;
};

// A product's result, cut into about square tiles.
class Tiles {
 public:
  Tiles(int64_t rows, int64_t columns, int64_t inner, int64_t wanted) : rows_(rows), columns_(columns) {
    wanted = std::min<double>(wanted, double(rows) * columns * inner / kLeastWork);
    while (count() < wanted && std::max(rows / (down_ + 1), columns / (across_ + 1)) >= kLeastSide) {
      (rows / down_ > columns / across_ ? down_ : across_)++;
    }
  }

  int64_t count() const { return down_ * across_; }
  Range rows(int64_t tile) const { return part(rows_, down_, tile / across_, kRowStep); }
  Range columns(int64_t tile) const { return part(columns_, across_, tile % across_, kColumnStep); }

 private:
  static Range part(int64_t size, int64_t parts, int64_t number, int64_t step) {
    const auto edge = [&](int64_t n) { return std::min(size, rounded_up(size * n / parts, step)); };
    return {edge(number), edge(number + 1) - edge(number)};
  }

  const int64_t rows_, columns_;
  int64_t down_ = 1, across_ = 1;
};

// Some rows and columns of a matrix, in a given type. It is a view if the matrix has that type, and else has room for a
// copy.
class Part {
 public:
  Part(const Tensor& whole, Range rows, Range columns, Type type) : whole_(whole), rows_(rows), columns_(columns) {
    if (type == whole.type) {
      operand = {whole.as<char>() + first(0) * (type == Type::kFloat32 ? 4 : 2), whole.shape[1]};
      return;
    }
    space_.reset(new float[rows.size * columns.size]);
    copy_ = {type, {rows.size, columns.size}, space_.get()};
    operand = {space_.get(), columns.size};
  }

  void fetch() const { copy_rows(true); }
  void put_back() const { copy_rows(false); }

  Operand operand;

 private:
  int64_t first(int64_t row) const { return (rows_.first + row) * whole_.shape[1] + columns_.first; }

  void copy_rows(bool is_fetch) const {
    if (!space_) return;
    const Tensor &from = is_fetch ? whole_ : copy_, &to = is_fetch ? copy_ : whole_;
    for (int64_t row = 0; row < rows_.size; row++) {
      const int64_t in_whole = first(row), in_copy = row * columns_.size;
      const int64_t source = is_fetch ? in_whole : in_copy, target = is_fetch ? in_copy : in_whole;
      const auto convert = [size = columns_.size](const auto* a, auto* b) {
        by_vector(size, [=](int64_t n, int lanes) INLINE_LAMBDA { store(b + n, load(a + n, lanes), lanes); });
      };
      if (from.type == Type::kFloat32) {
        convert(from.as<float>() + source, to.as<Bfloat16>() + target);
      } else {
        convert(from.as<Bfloat16>() + source, to.as<float>() + target);
      }
    }
  }

  const Tensor& whole_;
  const Range rows_, columns_;
  std::unique_ptr<float[]> space_;
  Tensor copy_{};
};

// Rounds a and b to the type T, multiplies them with float32 sums, and gives the result in the type Y.
void multiply(Call& call) {
  const Tensor a = call.input(0), b = call.input(1);
  require(a.is_matrix() && b.is_matrix(), "both factors must be matrices, in float32 or bfloat16");
  const bool transpose_a = call.attribute("transpose_a"), transpose_b = call.attribute("transpose_b");
  const int64_t rows = a.shape[transpose_a], inner = a.shape[!transpose_a], columns = b.shape[!transpose_b];
  require(b.shape[transpose_b] == inner, "the factors' inner sizes must be equal");
  const Type type = call.float_type("T");
  const Tensor y = call.output(0, call.float_type("Y"), {rows, columns});
  if (!y.size()) return;
  if (!inner) return (void)std::memset(y.data, 0, y.size() * (y.type == Type::kFloat32 ? 4 : 2));

  const int64_t rounds = y.type == Type::kFloat32 ? 1 : divided_up(y.size(), call.threads() * kMostToRound);
  const Tiles tiles(rows, columns, inner, rounds * call.threads());
  call.in_parallel(tiles.count(), [&](int64_t tile) {
    const Range down = tiles.rows(tile), across = tiles.columns(tile), along = {0, inner};
    if (!down.size || !across.size) return;
    const Part left(a, transpose_a ? along : down, transpose_a ? down : along, type);
    const Part right(b, transpose_b ? across : along, transpose_b ? along : across, type);
    const Part result(y, down, across, Type::kFloat32);
    left.fetch();
    right.fetch();
    if (!gemm(type, transpose_a, transpose_b, down.size, across.size, inner, left.operand, right.operand,
              result.operand)) {
      throw std::runtime_error("oneDNN failed to multiply");
    }
    result.put_back();
  });
}

}  // namespace

std::vector<Op> product_ops() {
  return {{"Multiply",
           multiply,
           {"a: A", "b: B"},
           {"y: Y"},
           {"A: {float, bfloat16}", "B: {float, bfloat16}", "T: {float, bfloat16}", "Y: {float, bfloat16}",
            "transpose_a: bool", "transpose_b: bool", "threads: int"}}};
}

}  // namespace squad_job
