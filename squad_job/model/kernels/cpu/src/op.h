// What an op sees of the program that runs it. Only tensorflow.cc knows that this is TensorFlow.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "simd.h"

namespace squad_job {

enum class Type { kFloat32 = 1, kInt32 = 3, kBfloat16 = 14, kUint32 = 22 };  // as TensorFlow numbers them
using Shape = std::vector<int64_t>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Tensor {
  Type type;
  Shape shape;
  void* data;

  int64_t size() const {
    int64_t product = 1;
    for (int64_t each : shape) product *= each;
    return product;
  }

  // An input that is left out is a vector of no values.
  bool given() const { return shape != Shape{0}; }
  bool is(Type wanted, const Shape& sizes) const { return type == wanted && shape == sizes; }
  bool is_matrix() const { return shape.size() == 2 && (type == Type::kFloat32 || type == Type::kBfloat16); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  // Copies `count` values from `first` on, as float32, and fills the last vector out with zeros.
  INLINE void read(int64_t first, int64_t count, Floats* to) const {
    const auto copy = [&](const auto* from) INLINE_LAMBDA {
      by_vector(count, [&](int64_t n, int lanes) INLINE_LAMBDA { *to++ = load(from + n, lanes); });
    };
    type == Type::kFloat32 ? copy(as<float>() + first) : copy(as<Bfloat16>() + first);
  }

  INLINE void write(int64_t first, int64_t count, const Floats* from) const {
    const auto copy = [&](auto* to) INLINE_LAMBDA {
      by_vector(count, [&](int64_t n, int lanes) INLINE_LAMBDA { store(to + n, *from++, lanes); });
    };
    type == Type::kFloat32 ? copy(as<float>() + first) : copy(as<Bfloat16>() + first);
  }
};

// One run of an op.
class Call {
 public:
  virtual ~Call() = default;
  virtual Tensor input(int number) = 0;
  // Returns the value of the variable that an input refers to, to be changed in place.
  virtual Tensor variable(int number) = 0;
  // The output may take the memory of the input `reusable`, if nothing else needs that.
  virtual Tensor output(int number, Type type, const Shape& shape, int reusable = -1) = 0;
  virtual double attribute(const std::string& name) = 0;

  Type float_type(const std::string& name) {
    const Type type = Type(int(attribute(name)));
    require(type == Type::kFloat32 || type == Type::kBfloat16, "a type must be float32 or bfloat16");
    return type;
  }

  // Returns how many threads may work at once, on this op and all others that are running.
  int64_t threads() {
    const double count = attribute("threads");
    require(count >= 1 && count <= 4096, "threads must be from 1 to 4096");
    return count;
  }

  // Runs tasks 0 to `count - 1`, and waits for them.
  void in_parallel(int64_t count, const std::function<void(int64_t)>& task);
};

struct Operand {
  void* data;
  int64_t row_step;
};

// Sets c [m, n], which is float32, to a [m, k] times b [k, n] on this thread. Returns whether it could.
bool gemm(Type type, bool transpose_a, bool transpose_b, int64_t m, int64_t n, int64_t k, Operand a, Operand b,
          Operand c);

// An op's definition. Its inputs, outputs and attributes are declared in the syntax of TensorFlow's REGISTER_OP.
struct Op {
  std::string name;
  void (*compute)(Call&);
  std::vector<std::string> inputs, outputs, attributes;
};

std::vector<Op> product_ops(), attention_ops(), norm_ops(), feature_ops(), adamw_ops();

inline std::vector<Op> all_ops() {
  std::vector<Op> ops;
  for (const auto& some : {product_ops(), attention_ops(), norm_ops(), feature_ops(), adamw_ops()}) {
    ops.insert(ops.end(), some.begin(), some.end());
  }
  return ops;
}

}  // namespace squad_job
