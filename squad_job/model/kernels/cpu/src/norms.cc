// LayerNorm or RMS norm of `dropout(x + bias) + residual`, and its gradient.
#include "tokens.h"

namespace squad_job {
namespace {

class Normalizer {
 public:
  Normalizer(Call& call, const Tokens& tokens)
      : tokens_(tokens), epsilon_(call.attribute("epsilon")), is_centered_(call.attribute("centered")) {}

  // Returns the mean of the row, or 0 for an RMS norm.
  INLINE float center(const Row& row) const {
    if (!is_centered_) return 0;
    Floats sum{};
    for (Floats x : row) sum += x;
    return sum_of_lanes(sum) / tokens_.features;
  }

  INLINE float mean_product(const Row& a, const Row& b) const {
    Floats sum{};
    for (int64_t n = 0; n < tokens_.vectors; n++) sum = multiply_add(a[n], b[n], sum);
    return sum_of_lanes(sum) / tokens_.features;
  }

  // Normalizes the row in place, and returns the factor that it was multiplied by.
  INLINE float normalize(Row& row) const {
    const float mean = center(row);
    for (Floats& x : row) x -= mean;
    const int in_last_vector = tokens_.features - (tokens_.vectors - 1) * kLanes;
    row.back() = lane_numbers() < in_last_vector ? row.back() : Floats{};
    const float factor = 1 / std::sqrt(mean_product(row, row) + epsilon_);
    for (Floats& x : row) x *= factor;
    return factor;
  }

 private:
  const Tokens tokens_;
  const float epsilon_;
  const bool is_centered_;
};

void normalize(Call& call) {
  const Tensor x = call.input(0), residual = call.input(2);
  const Tokens tokens(x);
  require(!residual.given() || tokens.fit(residual), "the residual must have the shape of x");
  const Row bias = tokens.per_feature(call.input(1));
  const Row gamma = tokens.per_feature(call.input(3)), beta = tokens.per_feature(call.input(4));
  const FeatureDropout dropout(call, 5, tokens);
  const Normalizer normalizer(call, tokens);
  const Tensor normalized = call.output(0, call.float_type("Y"), x.shape, 0);
  const Tensor total = call.output(1, Type::kFloat32, x.shape, 2);

  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row row(tokens.vectors), added(tokens.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(x, token, row);
      for (int64_t n = 0; n < tokens.vectors; n++) row[n] += bias[n];
      dropout.apply(token, row);
      if (residual.given()) tokens.read(residual, token, added);
      for (int64_t n = 0; n < tokens.vectors; n++) row[n] += added[n];
      tokens.write(total, token, row);
      normalizer.normalize(row);
      for (int64_t n = 0; n < tokens.vectors; n++) row[n] = multiply_add(row[n], gamma[n], beta[n]);
      tokens.write(normalized, token, row);
    }
  });
}

void normalize_gradient(Call& call) {
  const Tensor d_normalized = call.input(0), d_total = call.input(1), total = call.input(2);
  const Tokens tokens(total);
  require(tokens.fit(d_normalized) && (!d_total.given() || tokens.fit(d_total)), "a gradient has the wrong shape");
  const Row gamma = tokens.per_feature(call.input(3));
  const FeatureDropout dropout(call, 4, tokens);
  const Normalizer normalizer(call, tokens);
  const Tensor dx = call.output(0, call.float_type("X"), total.shape, 0);
  const Tensor d_residual = call.output(2, call.float_type("R"), total.shape, 1);
  ColumnSums d_bias(tokens), d_gamma(tokens), d_beta(tokens);

  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row unit(tokens.vectors), d(tokens.vectors), added(tokens.vectors);
    Floats *of_gamma = d_gamma.of_task(task), *of_beta = d_beta.of_task(task);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(total, token, unit);
      tokens.read(d_normalized, token, d);
      if (d_total.given()) tokens.read(d_total, token, added);
      const Floats factor = all(normalizer.normalize(unit));
      for (int64_t n = 0; n < tokens.vectors; n++) {
        of_beta[n] += d[n];
        of_gamma[n] = multiply_add(d[n], unit[n], of_gamma[n]);
        d[n] *= gamma[n];
      }
      const float mean = normalizer.center(d), slope = normalizer.mean_product(d, unit);
      for (int64_t n = 0; n < tokens.vectors; n++) d[n] = multiply_add(d[n] - mean - unit[n] * slope, factor, added[n]);
      tokens.write(d_residual, token, d);
      dropout.apply(token, d);
      tokens.write(dx, token, d);
      d_bias.add(task, d);
    }
  });
  d_bias.output(call, 1);
  d_gamma.output(call, 3);
  d_beta.output(call, 4);
}

}  // namespace

std::vector<Op> norm_ops() {
  // `total_is_used` is for the gradient in ops.py, to which TensorFlow hands zeros for an output that nothing reads.
  const std::vector<std::string> attributes = {"X: {float, bfloat16}", "R: {float, bfloat16}", "Y: {float, bfloat16}",
                                               "epsilon: float",       "centered: bool",       "total_is_used: bool",
                                               "threshold: int",       "kept_scale: float",    "threads: int"};
  return {
      {"Normalize",
       normalize,
       {"x: X", "bias: float", "residual: R", "gamma: float", "beta: float", "keys: uint32", "positions: int32"},
       {"normalized: Y", "total: float"},
       attributes},
      {"NormalizeGradient",
       normalize_gradient,
       {"d_normalized: Y", "d_total: float", "total: float", "gamma: float", "keys: uint32", "positions: int32"},
       {"dx: X", "d_bias: float", "d_residual: R", "d_gamma: float", "d_beta: float"},
       attributes},
  };
}

}  // namespace squad_job
