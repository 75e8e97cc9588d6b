// Helpers for the ops that act on each token separately. A token's features are padded with zeros to whole vectors.
#pragma once

#include <algorithm>

#include "dropout.h"

namespace squad_job {

using Row = std::vector<Floats>;

// The shape of a matrix [tokens, features], and its division into tasks.
struct Tokens {
  static constexpr int64_t kPerTask = 32;
  int64_t count, features, vectors, tasks;

  explicit Tokens(const Tensor& x) {
    require(x.is_matrix() && x.shape[1] > 0, "the input must be [tokens, features], in float32 or bfloat16");
    count = x.shape[0], features = x.shape[1];
    vectors = divided_up(features, kLanes), tasks = divided_up(count, kPerTask);
  }

  Shape shape() const { return {count, features}; }
  bool fit(const Tensor& other) const { return other.is_matrix() && other.shape == shape(); }
  int64_t first(int64_t task) const { return task * kPerTask; }
  int64_t end(int64_t task) const { return std::min(count, (task + 1) * kPerTask); }

  INLINE void read(const Tensor& x, int64_t token, Row& row) const { x.read(token * features, features, row.data()); }
  INLINE void write(const Tensor& y, int64_t token, const Row& row) const {
    y.write(token * features, features, row.data());
  }

  // Reads a bias or a scale. One that is left out is 0.
  Row per_feature(const Tensor& weights) const {
    Row row(vectors);
    if (weights.given()) {
      require(weights.is(Type::kFloat32, {features}), "a bias or a scale must have a float32 for each feature");
      read(weights, 0, row);
    }
    return row;
  }
};

// Sums over the tokens. Each task keeps its own, and those are added in order, so threads change no bit.
class ColumnSums {
 public:
  explicit ColumnSums(const Tokens& tokens) : tokens_(tokens), sums_(tokens.tasks * tokens.vectors) {}

  Floats* of_task(int64_t task) { return sums_.data() + task * tokens_.vectors; }

  INLINE void add(int64_t task, const Row& row) {
    Floats* sum = of_task(task);
    for (Floats x : row) *sum++ += x;
  }

  void output(Call& call, int number) {
    Row total(tokens_.vectors);
    for (int64_t task = 0; task < tokens_.tasks; task++) {
      for (int64_t n = 0; n < tokens_.vectors; n++) total[n] += of_task(task)[n];
    }
    tokens_.write(call.output(number, Type::kFloat32, {tokens_.features}), 0, total);
  }

 private:
  const Tokens tokens_;
  Row sums_;
};

// Dropout of features, from two inputs in a row: each token's key, and its position in its window.
class FeatureDropout {
 public:
  FeatureDropout(Call& call, int first_input, const Tokens& tokens)
      : dropout_(call, call.input(first_input), tokens.count),
        positions_(call.input(first_input + 1)),
        features_(tokens.features) {
    require(!dropout_.is_on() || positions_.is(Type::kInt32, {tokens.count}), "each token needs an int32 position");
  }

  INLINE void apply(int64_t token, Row& row) const {
    if (!dropout_.is_on()) return;
    Words indices = (Words)lane_numbers() + positions_.as<uint32_t>()[token] * features_;
    for (Floats& x : row) {
      x *= dropout_.mask(token, indices);
      indices += kLanes;
    }
  }

 private:
  const Dropout dropout_;
  const Tensor positions_;
  const uint32_t features_;
};

}  // namespace squad_job
