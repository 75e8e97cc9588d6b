// Vectors of the widest kind that this build's instruction set has, as the compiler's own types.
//
// The build forbids the compiler to fuse a product with a sum, so only `multiply_add` does.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace squad_job {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__x86_64__)
constexpr int kLanes = 4, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// `at_least` and `at_most` give x where it is NaN, so that a run that has diverged is seen to have.
#if defined(__AVX512F__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm512_max_ps(bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return _mm512_min_ps(bound, x); }
#elif defined(__AVX2__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
#elif defined(__x86_64__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats square_root(Floats x) { return _mm_sqrt_ps(x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm_max_ps(bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return _mm_min_ps(bound, x); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE Floats at_least(Floats x, Floats bound) { return vmaxq_f32(x, bound); }
INLINE Floats at_most(Floats x, Floats bound) { return vminq_f32(x, bound); }
#endif

INLINE Floats all(float x) { return x - Floats{}; }

// Takes lanes from a and b in turn, beginning with the lane kFirst of each.
template <int kFirst, int... kLane>
INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Transposes a square in place, by perfect shuffles.
INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  for (int apart = 1; apart < kLanes; apart *= 2) {
    Floats shuffled[kLanes];
    for (int n = 0; n < kLanes / 2; n++) {
      shuffled[2 * n] = interleaved<0>(rows[n], rows[n + kLanes / 2], kAll);
      shuffled[2 * n + 1] = interleaved<kLanes / 2>(rows[n], rows[n + kLanes / 2], kAll);
    }
    for (int n = 0; n < kLanes; n++) rows[n] = shuffled[n];
  }
}

// 0, 1, 2 and so on.
INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints numbers;
  std::memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

INLINE float sum_of_lanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int n = 1; n < kLanes / 4; n++) parts[0] += parts[n];
  return (parts[0][0] + parts[0][1]) + (parts[0][2] + parts[0][3]);
}

// Evaluates a polynomial, whose coefficients begin with the constant one.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return all(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, all(first));
  }
}

constexpr float kLog2E = 1.44269504f;

// Returns 2 to the power of x, to within 2e-7 of itself. It is exactly 0 below -127, and stays finite above 127.
INLINE Floats two_to_the(Floats x) {
  constexpr float kRounder = 12582912.f + 127;  // Adding it leaves the nearest integer's exponent in the lowest bits.
  x = at_most(at_least(x, all(-127)), all(127));
  const Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
  const Floats of_fraction =
      polynomial(fraction, 1.f, .69314718f, .24022651f, 5.5504109e-2f, 9.6181291e-3f, 1.3333558e-3f, 1.5403530e-4f);
  return of_fraction * (Floats)((Words)rounded << 23);
}

enum class Bfloat16 : uint16_t {};

// Loads the first `count` lanes. The others are 0.
INLINE Floats load(const float* from, int count = kLanes) {
  Floats x{};
  std::memcpy(&x, from, count * sizeof *from);
  return x;
}

INLINE Floats load(const Bfloat16* from, int count = kLanes) {
  HalfWords bits{};
  std::memcpy(&bits, from, count * sizeof *from);
#if defined(__AVX512F__)  // GCC would widen the two halves apart.
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Floats)(__builtin_convertvector(bits, Words) << 16);
#endif
}

INLINE void store(float* to, Floats x, int count = kLanes) { std::memcpy(to, &x, count * sizeof *to); }

// Rounds to the nearest, and a tie to the even one.
INLINE void store(Bfloat16* to, Floats x, int count = kLanes) {
#if defined(__AVX512BF16__)
  const auto halves = _mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const HalfWords halves = __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, HalfWords);
#endif
  std::memcpy(to, &halves, count * sizeof *to);
}

// Calls `visit(first, count)` for each vector's worth of `size` values. All but the last have a constant count.
template <class Visit>
INLINE void by_vector(int64_t size, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) visit(first, kLanes);
  if (first < size) visit(first, int(size - first));
}

constexpr int64_t divided_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t rounded_up(int64_t size, int64_t step) { return divided_up(size, step) * step; }

}  // namespace squad_job
