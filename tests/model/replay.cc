// Runs recorded calls of the CPU's ops with no TensorFlow, so that a sanitizer or an emulator can watch them.
//
// It reads calls from its standard input, as replay.py writes them, and writes each one's outputs or its error.
// Every tensor has an allocation of just its size, so that any access beyond it is seen.
#include <iostream>
#include <map>
#include <memory>

#include "op.h"

namespace squad_job {

bool gemm(Type type, bool turns_a, bool turns_b, int64_t m, int64_t n, int64_t k, Operand a, Operand b, Operand c) {
  const auto at = [type](Operand x, bool turns, int64_t row, int64_t column) {
    const int64_t index = turns ? column * x.row_step + row : row * x.row_step + column;
    if (type == Type::kFloat32) return static_cast<float*>(x.data)[index];
    return load(static_cast<Bfloat16*>(x.data) + index, 1)[0];
  };
  for (int64_t row = 0; row < m; row++) {
    for (int64_t column = 0; column < n; column++) {
      double sum = 0;
      for (int64_t inner = 0; inner < k; inner++) sum += at(a, turns_a, row, inner) * at(b, turns_b, inner, column);
      static_cast<float*>(c.data)[row * c.row_step + column] = sum;
    }
  }
  return true;
}

namespace {

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

int64_t bytes(const Tensor& x) { return x.size() * (x.type == Type::kBfloat16 ? 2 : 4); }

class RecordedCall : public Call {
 public:
  RecordedCall() {
    for (int count = next<int>(); count > 0; count--) {
      const std::string name = next<std::string>();
      attributes_[name] = next<double>();
    }
    for (int count = next<int>(); count > 0; count--) {
      const Type type = Type(next<int>());
      Shape shape(next<int>());
      for (int64_t& size : shape) size = next<int64_t>();
      inputs_.push_back(allocated(type, shape));
      std::cin.ignore().read(inputs_.back().as<char>(), bytes(inputs_.back()));
    }
  }

  Tensor input(int number) override { return inputs_.at(number); }
  Tensor variable(int number) override { return results_[number] = inputs_.at(number); }
  double attribute(const std::string& name) override { return attributes_.at(name); }

  // It takes over an input wherever TensorFlow might.
  Tensor output(int number, Type type, const Shape& shape, int reusable) override {
    const bool is_reused = reusable >= 0 && inputs_.at(reusable).is(type, shape);
    return results_[number] = is_reused ? inputs_[reusable] : allocated(type, shape);
  }

  void write_results() const {
    std::cout << "ok " << results_.size() << '\n';
    for (const auto& [number, x] : results_) (std::cout << bytes(x) << '\n').write(x.as<char>(), bytes(x));
  }

 private:
  Tensor allocated(Type type, const Shape& shape) {
    Tensor x = {type, shape, nullptr};
    x.data = memory_.emplace_back(new char[bytes(x)]).get();
    std::memset(x.data, 0xFF, bytes(x));  // NaN, in whatever an op leaves unwritten
    return x;
  }

  std::map<std::string, double> attributes_;
  std::vector<Tensor> inputs_;
  std::map<int, Tensor> results_;
  std::vector<std::unique_ptr<char[]>> memory_;
};

}  // namespace
}  // namespace squad_job

int main() {
  std::map<std::string, squad_job::Op> ops;
  for (const squad_job::Op& op : squad_job::all_ops()) ops[op.name] = op;
  for (std::string name; std::cin >> name;) {
    squad_job::RecordedCall call;
    try {
      ops.at(name).compute(call);
      call.write_results();
    } catch (const std::invalid_argument& error) {
      std::cout << "refused " << error.what() << '\n';
    }
  }
}
