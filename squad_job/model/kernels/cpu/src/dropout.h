// The masks of dropout.py, which defines them.
#pragma once

#include "op.h"

namespace squad_job {

class Dropout {
 public:
  // `keys` has a row for each of `count` windows or tokens. If it is left out, nothing is dropped.
  Dropout(Call& call, const Tensor& keys, int64_t count) : is_on_(keys.given()), keys_(keys.as<uint32_t>()) {
    require(!is_on_ || keys.is(Type::kUint32, {count, 2}), "keys must be uint32, with two for each window or token");
    const double threshold = call.attribute("threshold");
    require(threshold >= 0 && threshold <= UINT32_MAX, "threshold must fit in 32 bits");
    threshold_ = threshold;
    scale_ = call.attribute("kept_scale");
  }

  bool is_on() const { return is_on_; }

  // Returns the mask for the values that have these indices, under the key in this row.
  INLINE Floats mask(int64_t row, Words indices) const {
    Words x = indices + keys_[2 * row];
    x = (x ^ x >> 17) * 0xED5AD4BBu + keys_[2 * row + 1];
    x = (x ^ x >> 11) * 0xAC4C1B51u;
    x = (x ^ x >> 15) * 0x31848BABu;
    return x >= threshold_ ? all(scale_) : Floats{};
  }

 private:
  bool is_on_;
  const uint32_t* keys_;
  uint32_t threshold_;
  float scale_;
};

}  // namespace squad_job
