// AdamW in one pass over memory, for some weights whose gradients and moments lie end to end.
//
// It rounds at the same steps as the plain back end, so ranks keep equal weights whatever each of them runs.
#include <algorithm>

#include "op.h"

namespace squad_job {
namespace {

constexpr int64_t kPerTask = 1 << 15;
constexpr int kFirstWeight = 5;  // among the inputs

// The fields of `Update` in operands.py, in their order.
struct Update {
  float factor, rate, decay, beta1, beta2, beta1_power, beta2_power, epsilon;
};

struct Stretch {
  float* weights;
  int64_t first, size;  // in the gradient and the moments
  bool decays;
};

void adamw(Call& call) {
  const Tensor m = call.variable(0), v = call.variable(1), gradient = call.input(2);
  const Tensor scalars = call.input(3), decays = call.input(4);
  const int64_t count = call.attribute("N");
  require(scalars.is(Type::kFloat32, {sizeof(Update) / sizeof(float)}), "the update must be eight float32");
  require(decays.is(Type::kInt32, {count}), "decays must have an int32 for each weight");

  std::vector<Stretch> stretches;
  int64_t size = 0;
  for (int64_t n = 0; n < count; n++) {
    const Tensor weight = call.variable(kFirstWeight + n);
    require(weight.type == Type::kFloat32, "a weight that learns must be float32");
    for (int64_t first = 0; first < weight.size(); first += kPerTask) {
      const int64_t length = std::min(kPerTask, weight.size() - first);
      stretches.push_back({weight.as<float>() + first, size + first, length, decays.as<int32_t>()[n] != 0});
    }
    size += weight.size();
  }
  for (const Tensor& each : {m, v, gradient}) {
    require(each.type == Type::kFloat32 && each.size() == size, "each weight needs a float32 gradient and two moments");
  }
  Update update;
  std::memcpy(&update, scalars.data, sizeof update);

  call.in_parallel(stretches.size(), [&](int64_t task) {
    const auto [factor, rate, decay, beta1, beta2, beta1_power, beta2_power, epsilon] = update;
    const Stretch own = stretches[task];
    const Floats step = all(rate * std::sqrt(1 - beta2_power) / (1 - beta1_power)), least = all(epsilon);
    const Floats shrinking = all(own.decays ? rate * decay : 0), scale = all(factor);
    const Floats of_first = all(1 - beta1), of_second = all(1 - beta2);
    const float* gradients = gradient.as<float>() + own.first;
    float *firsts = m.as<float>() + own.first, *seconds = v.as<float>() + own.first;
    by_vector(own.size, [=](int64_t n, int lanes) INLINE_LAMBDA {
      const Floats g = scale != 0 ? load(gradients + n, lanes) * scale : Floats{};
      Floats first = load(firsts + n, lanes), second = load(seconds + n, lanes), weight = load(own.weights + n, lanes);
      first += (g - first) * of_first;
      second += (g * g - second) * of_second;
      weight -= weight * shrinking;
      weight -= first * step / (square_root(second) + least);
      store(firsts + n, first, lanes);
      store(seconds + n, second, lanes);
      store(own.weights + n, weight, lanes);
    });
  });
}

}  // namespace

std::vector<Op> adamw_ops() {
  return {{"AdamW",
           adamw,
           {"m: resource", "v: resource", "gradient: float", "update: float", "decays: int32", "weights: N * resource"},
           {},
           {"N: int", "threads: int"}}};
}

}  // namespace squad_job
