// The element-wise ops: biases, activations and gates, dropout, and RoPE.
#include "tokens.h"

namespace squad_job {
namespace {

struct Activated {
  Floats value, slope;
};

INLINE Floats sigmoid(Floats x) { return 1 / (1 + two_to_the(x * -kLog2E)); }

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, whose error is below 1e-7.
INLINE Activated gelu(Floats x) {
  const Floats density = two_to_the(x * x * (-kLog2E / 2)) * .39894228f;
  const Floats t = 1 / multiply_add(at_least(x, -x), all(.2316419f), all(1));
  const Floats tail = density * t * polynomial(t, .31938153f, -.35656378f, 1.78147794f, -1.82125598f, 1.33027443f);
  const Floats below = x < 0 ? tail : 1 - tail;
  return {x * below, multiply_add(x, density, below)};
}

// GELU's tanh approximation, written with the identity (1 + tanh u) / 2 = sigmoid 2u.
INLINE Activated tanh_gelu(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = .044715f * kLinear;
  const Floats gate = sigmoid(polynomial(x * x, kLinear, kCubic) * x), y = x * gate;
  return {y, multiply_add(polynomial(x * x, kLinear, 3 * kCubic) * y, 1 - gate, gate)};
}

INLINE Activated silu(Floats x) {
  const Floats gate = sigmoid(x), y = x * gate;
  return {y, multiply_add(y, 1 - gate, gate)};
}

INLINE Activated relu(Floats x) { return {at_least(x, Floats{}), x > 0 ? all(1) : Floats{}}; }

template <Activated activation(Floats)>
INLINE void activate_row(Floats* __restrict row, const Floats* __restrict bias, Floats* __restrict slopes,
                         int64_t count) {
#pragma GCC unroll 4
  for (int64_t n = 0; n < count; n++) {
    const Activated activated = activation(row[n] + bias[n]);
    row[n] = activated.value, slopes[n] = activated.slope;
  }
}

// Returns activation(x + bias) * gate, and its derivatives by x and by the gate. The bias and the gate may be left
// out.
template <Activated activation(Floats)>
void activate(Call& call) {
  const Tensor x = call.input(0), gate = call.input(2);
  const Tokens tokens(x);
  require(!gate.given() || tokens.fit(gate), "the gate must have the shape of x");
  const Row bias = tokens.per_feature(call.input(1));
  const Tensor y = call.output(0, x.type, x.shape, 0);
  const Tensor x_slope = call.output(1, x.type, x.shape), gate_slope = call.output(2, x.type, gate.shape, 2);

  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row row(tokens.vectors), slopes(tokens.vectors), gates(tokens.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(x, token, row);
      activate_row<activation>(row.data(), bias.data(), slopes.data(), tokens.vectors);
      if (gate.given()) {
        tokens.read(gate, token, gates);
        tokens.write(gate_slope, token, row);
        for (int64_t n = 0; n < tokens.vectors; n++) row[n] *= gates[n], slopes[n] *= gates[n];
      }
      tokens.write(y, token, row);
      tokens.write(x_slope, token, slopes);
    }
  });
}

void activation_gradient(Call& call) {
  const Tensor dy = call.input(0), x_slope = call.input(1), gate_slope = call.input(2);
  const Tokens tokens(dy);
  require(tokens.fit(x_slope) && (!gate_slope.given() || tokens.fit(gate_slope)), "a slope must have the shape of dy");
  const Tensor dx = call.output(0, dy.type, dy.shape, 0), d_gate = call.output(2, dy.type, gate_slope.shape, 2);
  ColumnSums d_bias(tokens);

  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row d(tokens.vectors), row(tokens.vectors);
    const auto times_d = [&](const Tensor& slope, const Tensor& result, int64_t token) {
      tokens.read(slope, token, row);
      for (int64_t n = 0; n < tokens.vectors; n++) row[n] *= d[n];
      tokens.write(result, token, row);
    };
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(dy, token, d);
      if (gate_slope.given()) times_d(gate_slope, d_gate, token);
      times_d(x_slope, dx, token);
      d_bias.add(task, row);
    }
  });
  d_bias.output(call, 1);
}

void add_bias(Call& call) {
  const Tensor x = call.input(0);
  const Tokens tokens(x);
  const Row bias = tokens.per_feature(call.input(1));
  const Tensor y = call.output(0, x.type, x.shape, 0);
  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row row(tokens.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(x, token, row);
      for (int64_t n = 0; n < tokens.vectors; n++) row[n] += bias[n];
      tokens.write(y, token, row);
    }
  });
}

// A bias's gradient. TensorFlow's own op would add in bfloat16, which drops small terms.
void sum_columns(Call& call) {
  const Tensor x = call.input(0);
  const Tokens tokens(x);
  ColumnSums sums(tokens);
  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row row(tokens.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(x, token, row);
      sums.add(task, row);
    }
  });
  sums.output(call, 0);
}

void drop(Call& call) {
  const Tensor x = call.input(0);
  const Tokens tokens(x);
  const FeatureDropout dropout(call, 1, tokens);
  const Tensor y = call.output(0, x.type, x.shape, 0);
  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row row(tokens.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      tokens.read(x, token, row);
      dropout.apply(token, row);
      tokens.write(y, token, row);
    }
  });
}

// Applies RoPE, which pairs each feature in the first half of a head with one in the second half.
void rotate(Call& call) {
  const Tensor x = call.input(0), cosines = call.input(1), sines = call.input(2);
  const Tokens tokens(x), angles(cosines);
  const int64_t half = angles.features;
  require(angles.count == tokens.count && angles.fit(sines), "each token needs its cosines and its sines");
  require(tokens.features % half == 0 && tokens.features / half % 2 == 0, "a head needs two features for each angle");
  const float direction = call.attribute("backwards") ? -1 : 1;
  const Tensor y = call.output(0, x.type, x.shape, 0);

  call.in_parallel(tokens.tasks, [&](int64_t task) {
    Row cos(angles.vectors), sin(angles.vectors), first(angles.vectors), second(angles.vectors);
    for (int64_t token = tokens.first(task); token < tokens.end(task); token++) {
      angles.read(cosines, token, cos);
      angles.read(sines, token, sin);
      for (int64_t head = token * tokens.features; head < (token + 1) * tokens.features; head += 2 * half) {
        x.read(head, half, first.data());
        x.read(head + half, half, second.data());
        for (int64_t n = 0; n < angles.vectors; n++) {
          const Floats a = first[n], b = second[n], sine = sin[n] * direction;
          first[n] = a * cos[n] - b * sine;
          second[n] = b * cos[n] + a * sine;
        }
        y.write(head, half, first.data());
        y.write(head + half, half, second.data());
      }
    }
  });
}

const char* const kType = "T: {float, bfloat16}";

template <Activated activation(Floats)>
Op activation_op(const char* name) {
  return {name,
          activate<activation>,
          {"x: T", "bias: float", "gate: T"},
          {"y: T", "x_slope: T", "gate_slope: T"},
          {kType, "threads: int"}};
}

}  // namespace

std::vector<Op> feature_ops() {
  return {
      activation_op<gelu>("Gelu"),
      activation_op<tanh_gelu>("TanhGelu"),
      activation_op<silu>("Silu"),
      activation_op<relu>("Relu"),
      {"ActivationGradient",
       activation_gradient,
       {"dy: T", "x_slope: T", "gate_slope: T"},
       {"dx: T", "d_bias: float", "d_gate: T"},
       {kType, "threads: int"}},
      {"AddBias", add_bias, {"x: T", "bias: float"}, {"y: T"}, {kType, "threads: int"}},
      {"SumColumns", sum_columns, {"x: T"}, {"sums: float"}, {kType, "threads: int"}},
      {"Drop",
       drop,
       {"x: T", "keys: uint32", "positions: int32"},
       {"y: T"},
       {kType, "threshold: int", "kept_scale: float", "threads: int"}},
      {"Rotate",
       rotate,
       {"x: T", "cosines: float", "sines: float"},
       {"y: T"},
       {kType, "backwards: bool", "threads: int"}},
  };
}

}  // namespace squad_job
