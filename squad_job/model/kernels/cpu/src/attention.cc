// Attention over windows that lie end to end, and its gradient.
//
// It takes one head of one window, and a block of its queries at a time. The block's scores are [keys, queries], so the
// softmax runs down the lanes of a vector. No score is kept: the gradient computes them again, so memory grows only
// with a window's length.
#include <optional>

#include "dropout.h"
#include "matrices.h"

namespace squad_job {
namespace {

constexpr int kBlock = kTileColumns;   // queries
constexpr int64_t kLongest = 1 << 24;  // tokens in a window
constexpr float kMasked = -1e30f;

// A window's queries are its last tokens. Any earlier ones are a prefix that it shares with an earlier window.
struct Window {
  int64_t number, first_query, queries, first_key, keys;
  uint32_t length;  // the whole window's, which dropout's indices depend on
};

// The checked inputs and attributes that the forward and backward ops share.
struct Problem {
  enum Input { kQuery, kKey, kValue, kWindows, kKeys, kQueryTable, kKeyTable, kCount };

  Tensor query, key, value, query_table, key_table;
  std::vector<Window> windows;
  Dropout dropout;
  int64_t heads, key_heads, head_dim;
  int32_t min_distance, max_distance;  // the range of query position minus key position that attention sees

  explicit Problem(Call& call)
      : query(call.input(kQuery)),
        key(call.input(kKey)),
        value(call.input(kValue)),
        query_table(call.input(kQueryTable)),
        key_table(call.input(kKeyTable)),
        windows(windows_of(call.input(kWindows))),
        dropout(call, call.input(kKeys), windows.size()) {
    require(query.is_matrix() && key.is_matrix() && value.is(key.type, key.shape),
            "queries, keys and values must be [tokens, features], and the last two alike");
    const double given_heads = call.attribute("heads"), radius = call.attribute("sliding_radius");
    require(given_heads >= 1 && given_heads <= query.shape[1], "each head needs at least one feature");
    heads = given_heads, head_dim = query.shape[1] / heads, key_heads = key.shape[1] / head_dim;
    require(heads * head_dim == query.shape[1], "the heads must divide the queries' features");
    require(key_heads > 0 && key_heads * head_dim == key.shape[1] && heads % key_heads == 0,
            "the keys must have whole heads, whose number divides that of the queries' heads");
    max_distance = radius < 0 ? kLongest : std::min<double>(radius, kLongest);
    min_distance = call.attribute("causal") ? 0 : -max_distance;

    const Window last = windows.empty() ? Window{} : windows.back();
    require(last.first_query + last.queries == query.shape[0] && last.first_key + last.keys == key.shape[0],
            "the windows must hold all the queries and all the keys");
    for (const Tensor& table : {query_table, key_table}) {
      if (!table.given()) continue;
      require(table.shape.size() == 3 && table.is(Type::kFloat32, {heads, table.shape[1] / 2 * 2, head_dim}),
              "a bias table must be float32, and [heads, 2 * span, head_dim]");
      for (const Window& each : windows) require(each.keys <= table.shape[1] / 2, "a window is longer than the span");
    }
  }

  static std::vector<Window> windows_of(const Tensor& sizes) {
    require(sizes.shape.size() == 2 && sizes.is(Type::kInt32, {sizes.shape[0], 3}), "windows must be int32 [n, 3]");
    std::vector<Window> windows;
    for (int64_t n = 0, first_query = 0, first_key = 0; n < sizes.shape[0]; n++) {
      const int32_t* own = sizes.as<int32_t>() + 3 * n;
      require(0 <= own[0] && own[0] <= own[1] && own[1] <= own[2] && own[2] <= kLongest,
              "a window needs 0 <= queries <= keys <= length <= 16777216");
      windows.push_back({n, first_query, own[0], first_key, own[1], uint32_t(own[2])});
      first_query += own[0], first_key += own[1];
    }
    return windows;
  }

  int64_t group() const { return heads / key_heads; }
  bool has_relative_bias() const { return query_table.given() || key_table.given(); }
};

// Some of a window's queries, and the keys that any of them may see.
struct Block {
  int64_t first_query, queries;  // among all the windows'
  int64_t position;              // of its first query in the window
  int64_t first_key, keys;       // in the window, and in whole tiles

  Block(const Problem& problem, const Window& window, int64_t first)
      : first_query(window.first_query + first),
        queries(std::min<int64_t>(kBlock, window.queries - first)),
        position(window.keys - window.queries + first),
        first_key(std::max<int64_t>(position - problem.max_distance, 0) / kTileRows * kTileRows),
        keys(rounded_up(std::min(position + queries - problem.min_distance, window.keys) - first_key, kTileRows)) {}
};

// One side of DeBERTa's relative position bias, for one head: a query or a key times a relative position's embedding.
//
// It takes a square of kBlock queries and keys at a time. Its own side's tokens are multiplied by the embeddings of all
// the relative positions in that square, and each score's bias is then one of those products.
class RelativeBias {
 public:
  RelativeBias(const Tensor& table, int64_t head, int64_t head_dim, int64_t longest, Multiplier& multiplier)
      : multiplier_(multiplier),
        head_dim_(head_dim),
        longest_(longest),
        first_((head * table.shape[1] + table.shape[1] / 2 - longest) * head_dim),
        vectors_(2 * (longest + kMargin), head_dim),
        own_(head_dim, kBlock),
        products_(2 * kBlock, kBlock) {
    vectors_.read(table, first_, head_dim, 2 * longest, kMargin);
  }

  // `scores` is [other, own], and the other side's first token lies `apart` places after the own side's.
  void add(View own, int64_t apart, View scores) {
    own_.transpose(own, head_dim_);
    multiplier_.multiply<Result::kReplaces>(vectors_.from_row(band(apart)), own_, products_, 2 * kBlock, head_dim_,
                                            kBlock);
    for (int other = 0; other < kBlock; other++) {
      for (int n = 0; n < kBlock; n++) scores(other, n) += products_(kBlock + other - n, n);
    }
  }

  void add_gradient(View own, int64_t apart, View d_scores, View d_own) {
    if (!d_vectors_) d_vectors_.emplace(2 * (longest_ + kMargin), head_dim_);
    products_.clear();
    for (int other = 0; other < kBlock; other++) {
      for (int n = 0; n < kBlock; n++) products_(kBlock + other - n, n) = d_scores(other, n);
    }
    multiplier_.multiply<Result::kAdds>(products_.transposed(), vectors_.from_row(band(apart)), d_own, kBlock,
                                        2 * kBlock, head_dim_);
    multiplier_.multiply<Result::kAdds>(products_, own, d_vectors_->from_row(band(apart)), 2 * kBlock, kBlock,
                                        head_dim_);
  }

  // Adds the accumulated gradient to the table's.
  void finish(const Tensor& d_table) const {
    if (!d_vectors_) return;
    for (int64_t row = 0; row < 2 * longest_; row++) {
      float* to = d_table.as<float>() + first_ + row * head_dim_;
      for (int64_t n = 0; n < head_dim_; n++) to[n] += (*d_vectors_)(kMargin + row, n);
    }
  }

 private:
  static constexpr int kMargin = kBlock;  // rows of zeros at each end, for squares that overhang the window

  int64_t band(int64_t apart) const { return kMargin + longest_ + apart - kBlock; }

  Multiplier& multiplier_;
  const int64_t head_dim_, longest_, first_;
  Matrix vectors_, own_, products_;
  std::optional<Matrix> d_vectors_;
};

// One head of one window, with the scores of the block that it last took.
class Head {
 public:
  Head(const Problem& problem, const Window& window, int64_t number)
      : multiplier(problem.query.type),
        keys(window.keys + kBlock, problem.head_dim),
        values(window.keys, problem.head_dim),
        queries(kBlock, problem.head_dim),
        scores(most_keys(problem, window), kBlock),
        problem_(problem),
        window_(window),
        number_(number),
        transposed_(problem.head_dim, kBlock) {
    keys.read(problem.key, key_start(), problem.key.shape[1], window.keys);
    values.read(problem.value, key_start(), problem.key.shape[1], window.keys);
    if (problem.query_table.given())
      query_bias.emplace(problem.query_table, number, problem.head_dim, window.keys, multiplier);
    if (problem.key_table.given())
      key_bias.emplace(problem.key_table, number, problem.head_dim, window.keys, multiplier);
  }

  // Returns the most keys that a block of queries can see, with room to round them to whole tiles.
  static int64_t most_keys(const Problem& problem, const Window& window) {
    return std::min<int64_t>(window.keys, problem.max_distance - problem.min_distance + kBlock + kTileRows);
  }

  int64_t key_start() const {
    return (window_.first_key * problem_.key_heads + number_ / problem_.group()) * problem_.head_dim;
  }
  int64_t query_start(const Block& block) const {
    return (block.first_query * problem_.heads + number_) * problem_.head_dim;
  }
  int64_t statistics_start(const Block& block) const { return number_ * problem_.query.shape[0] + block.first_query; }

  // Reads the block's rows of a tensor that is laid out as the queries are.
  void read(const Tensor& x, const Block& block, Matrix& rows) const {
    if (block.queries < kBlock) rows.clear();
    rows.read(x, query_start(block), x.shape[1], block.queries);
  }

  // Sets `products` to the product of each of the block's keys or values with each of `rows`.
  void multiply_by_keys(const Matrix& by_key, const Matrix& rows, const Block& block, Matrix& products) {
    transposed_.transpose(rows, problem_.head_dim);
    multiplier.multiply<Result::kReplaces>(by_key.from_row(block.first_key), transposed_, products, block.keys,
                                           problem_.head_dim, kBlock);
  }

  // Computes the block's scores, before their mask.
  void score(const Block& block) {
    read(problem_.query, block, queries);
    multiply_by_keys(keys, queries, block, scores);
    for (int64_t n = 0; problem_.has_relative_bias() && n < block.keys; n += kBlock) {
      const int64_t key = block.first_key + n;
      if (query_bias) query_bias->add(queries, key - block.position, scores.from_row(n));
      if (key_bias) key_bias->add(keys.from_row(key), block.position - key, scores.from_row(n).transposed());
    }
  }

  // Returns the positions of a vector of the block's queries.
  INLINE static Ints positions(const Block& block, int vector) {
    return lane_numbers() + int32_t(block.position + vector * kLanes);
  }

  // Returns the scores times log2(e), for a base-2 softmax, and kMasked where the query does not see the key.
  INLINE Floats masked(Floats score, Ints positions, int32_t key) const {
    const Words beyond_least = (Words)(positions - key - problem_.min_distance);
    const uint32_t seen = key < window_.keys ? problem_.max_distance - problem_.min_distance + 1 : 0;
    return beyond_least < seen ? score * kLog2E : all(kMasked);
  }

  INLINE Words first_indices(Ints positions) const {
    return ((Words)positions + uint32_t(number_) * window_.length) * window_.length;
  }

  Multiplier multiplier;
  Matrix keys, values, queries, scores;
  std::optional<RelativeBias> query_bias, key_bias;

 private:
  const Problem& problem_;
  const Window window_;
  const int64_t number_;
  Matrix transposed_;
};

void attend_head(const Problem& problem, const Window& window, int64_t number, const Tensor& attended, float* logs) {
  Head head(problem, window, number);
  Matrix out(kBlock, problem.head_dim);
  const Dropout dropout = problem.dropout;
  for (int64_t first = 0; first < window.queries; first += kBlock) {
    const Block block(problem, window, first);
    head.score(block);
    Floats tops[kTileVectors], sums[kTileVectors];
    for (int vector = 0; vector * kLanes < block.queries; vector++) {
      const Ints positions = Head::positions(block, vector);
      const Words indices = head.first_indices(positions) + uint32_t(block.first_key);
      Floats* const column = head.scores.row(0) + vector;
      Floats top = all(kMasked), sum{};
      for (int64_t n = 0; n < block.keys; n++) {
        Floats& score = column[n * kTileVectors];
        score = head.masked(score, positions, block.first_key + n);
        top = at_least(top, score);
      }
      for (int64_t n = 0; n < block.keys; n++) {
        Floats& score = column[n * kTileVectors];
        const Floats weight = two_to_the(score - top);
        sum += weight;
        score = dropout.is_on() ? weight * dropout.mask(window.number, indices + uint32_t(n)) : weight;
      }
      tops[vector] = top, sums[vector] = sum;
    }
    const View values = head.values.from_row(block.first_key);
    head.multiplier.multiply<Result::kReplaces>(head.scores.transposed(), values, out, block.queries, block.keys,
                                                problem.head_dim);
    for (int64_t query = 0; query < block.queries; query++) {
      const float sum = sums[query / kLanes][query % kLanes], inverse = 1 / sum;
      for (int64_t n = 0; n * kLanes < problem.head_dim; n++) out.row(query)[n] *= inverse;
      logs[head.statistics_start(block) + query] = tops[query / kLanes][query % kLanes] + std::log2(sum);
    }
    out.write(attended, head.query_start(block), attended.shape[1], block.queries);
  }
}

// Beside the result, it gives the base-2 logarithm of each softmax's denominator, as [heads, queries].
void attend(Call& call) {
  const Problem problem(call);
  const Tensor attended = call.output(0, problem.query.type, problem.query.shape, Problem::kQuery);
  const Tensor logs = call.output(1, Type::kFloat32, {problem.heads, problem.query.shape[0]});
  call.in_parallel(problem.windows.size() * problem.heads, [&](int64_t task) {
    attend_head(problem, problem.windows[task / problem.heads], task % problem.heads, attended, logs.as<float>());
  });
}

struct Gradients {
  Tensor attended, logs, d_attended;  // inputs
  Tensor d_query, d_key, d_value, d_query_table, d_key_table;
};

// Writes the gradients of one head's queries, and adds to those of its keys, values and bias tables.
void add_head_gradient(const Problem& problem, const Window& window, int64_t number, const Gradients& all_heads,
                       Matrix& d_keys, Matrix& d_values) {
  const int64_t head_dim = problem.head_dim;
  Head head(problem, window, number);
  Matrix out(kBlock, head_dim), d_out(kBlock, head_dim), d_queries(kBlock, head_dim);
  Matrix d_scores(Head::most_keys(problem, window), kBlock);
  const Dropout dropout = problem.dropout;
  for (int64_t first = 0; first < window.queries; first += kBlock) {
    const Block block(problem, window, first);
    head.score(block);
    head.read(all_heads.attended, block, out);
    head.read(all_heads.d_attended, block, d_out);
    head.multiply_by_keys(head.values, d_out, block, d_scores);

    // A softmax's gradient needs the sum of each weight times its gradient, which is cheaper over head_dim.
    Floats logs[kTileVectors], sums[kTileVectors] = {};
    for (Floats& each : logs) each = all(-kMasked);  // so that a lane with no query has no weights
    for (int64_t query = 0; query < block.queries; query++) {
      logs[query / kLanes][query % kLanes] = all_heads.logs.as<float>()[head.statistics_start(block) + query];
      Floats sum{};
      for (int64_t n = 0; n * kLanes < head_dim; n++) sum = multiply_add(out.row(query)[n], d_out.row(query)[n], sum);
      sums[query / kLanes][query % kLanes] = sum_of_lanes(sum);
    }
    for (int vector = 0; vector * kLanes < block.queries; vector++) {
      const Ints positions = Head::positions(block, vector);
      const Words indices = head.first_indices(positions) + uint32_t(block.first_key);
      const Floats log = logs[vector], sum = sums[vector];
      Floats *const column = head.scores.row(0) + vector, *const d_column = d_scores.row(0) + vector;
      for (int64_t n = 0; n < block.keys; n++) {
        Floats &score = column[n * kTileVectors], &d_score = d_column[n * kTileVectors];
        const Floats weight = two_to_the(head.masked(score, positions, block.first_key + n) - log);
        const Floats kept = dropout.is_on() ? weight * dropout.mask(window.number, indices + uint32_t(n)) : weight;
        d_score = kept * d_score - weight * sum;
        score = kept;
      }
    }

    const int64_t key = block.first_key;
    head.multiplier.multiply<Result::kAdds>(head.scores, d_out, d_values.from_row(key), block.keys, block.queries,
                                            head_dim);
    head.multiplier.multiply<Result::kAdds>(d_scores, head.queries, d_keys.from_row(key), block.keys, block.queries,
                                            head_dim);
    head.multiplier.multiply<Result::kReplaces>(d_scores.transposed(), head.keys.from_row(key), d_queries,
                                                block.queries, block.keys, head_dim);
    if (problem.has_relative_bias()) {
      std::fill(d_scores.row(block.keys), d_scores.row(rounded_up(block.keys, kBlock)), Floats{});
      for (int64_t n = 0; n < block.keys; n += kBlock) {
        const View square = d_scores.from_row(n);
        const int64_t apart = key + n - block.position;
        if (head.query_bias) head.query_bias->add_gradient(head.queries, apart, square, d_queries);
        if (head.key_bias) {
          head.key_bias->add_gradient(head.keys.from_row(key + n), -apart, square.transposed(),
                                     d_keys.from_row(key + n));
        }
      }
    }
    d_queries.write(all_heads.d_query, head.query_start(block), problem.query.shape[1], block.queries);
  }
  if (head.query_bias) head.query_bias->finish(all_heads.d_query_table);
  if (head.key_bias) head.key_bias->finish(all_heads.d_key_table);
}

void attend_gradient(Call& call) {
  const Problem problem(call);
  const auto like = [&](int number, const Tensor& x) { return call.output(number, x.type, x.shape); };
  const Tensor attended = call.input(Problem::kCount), logs = call.input(Problem::kCount + 1);
  const Tensor d_attended = call.input(Problem::kCount + 2);
  for (const Tensor& each : {attended, d_attended}) {
    require(each.is(problem.query.type, problem.query.shape), "the result and its gradient must be like the queries");
  }
  require(logs.is(Type::kFloat32, {problem.heads, problem.query.shape[0]}), "logs must be float32 [heads, queries]");
  const Gradients gradients = {attended,
                               logs,
                               d_attended,
                               call.output(0, problem.query.type, problem.query.shape, Problem::kCount + 2),
                               like(1, problem.key),
                               like(2, problem.value),
                               like(3, problem.query_table),
                               like(4, problem.key_table)};
  for (const Tensor& table : {gradients.d_query_table, gradients.d_key_table}) {
    std::fill_n(table.as<float>(), table.size(), 0.f);
  }

  // One task takes all that adds to one gradient: heads that share their keys, and windows that share bias tables.
  const int64_t windows = problem.windows.size(),
                together = problem.has_relative_bias() ? std::max<int64_t>(windows, 1) : 1;
  call.in_parallel(windows / together * problem.key_heads, [&](int64_t task) {
    const int64_t first = task / problem.key_heads * together, key_head = task % problem.key_heads;
    for (int64_t n = first; n < first + together; n++) {
      const Window& window = problem.windows[n];
      Matrix d_keys(window.keys + kBlock, problem.head_dim), d_values(window.keys, problem.head_dim);
      for (int64_t head = key_head * problem.group(); head < (key_head + 1) * problem.group(); head++) {
        add_head_gradient(problem, window, head, gradients, d_keys, d_values);
      }
      const int64_t start = (window.first_key * problem.key_heads + key_head) * problem.head_dim;
      d_keys.write(gradients.d_key, start, problem.key.shape[1], window.keys);
      d_values.write(gradients.d_value, start, problem.key.shape[1], window.keys);
    }
  });
}

}  // namespace

std::vector<Op> attention_ops() {
  const std::vector<std::string> attributes = {"T: {float, bfloat16}", "heads: int",     "sliding_radius: int",
                                               "causal: bool",         "threshold: int", "kept_scale: float",
                                               "threads: int"};
  const std::vector<std::string> inputs = {"query: T",
                                           "key: T",
                                           "value: T",
                                           "windows: int32",
                                           "keys: uint32",
                                           "query_table: float",
                                           "key_table: float"};
  std::vector<std::string> for_gradient = inputs;
  for_gradient.insert(for_gradient.end(), {"attended: T", "logs: float", "d_attended: T"});
  return {
      {"Attend", attend, inputs, {"attended: T", "logs: float"}, attributes},
      {"AttendGradient",
       attend_gradient,
       for_gradient,
       {"d_query: T", "d_key: T", "d_value: T", "d_query_table: float", "d_key_table: float"},
       attributes},
  };
}

}  // namespace squad_job
