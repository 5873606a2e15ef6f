#pragma once

#include <map>

#include "ops/host_call.h"

namespace inphase {

/// Hashes the n-grams that end at a token. Each head has its own prime number of the table's rows,
/// and the heads come in order of n, from 2 on, equally many for each.
struct NgramHash {
  int64_t restart_token;             // it stands in for itself and everything before it
  std::vector<int64_t> multipliers;  // for the token itself, the one before it, and so on
  std::vector<int64_t> sizes;        // for each head
  std::vector<int64_t> offsets;
};

/// A frozen table of n-gram embeddings. It can be larger than a GPU, so it is not a parameter: it
/// stays in the model's files, whose pages the ranks of a host share, and the host reads its rows.
class NgramTable {
 public:
  struct Spec {
    std::string name;  // of its module in a checkpoint
    int64_t rows;
    int64_t width;
    NgramHash hash;
  };

  /// Consecutive rows.
  struct Part {
    std::shared_ptr<const char> bytes;
    int64_t first_row;
  };

  explicit NgramTable(Spec spec) : spec_(std::move(spec)) {}

  const Spec& spec() const { return spec_; }
  int64_t ngram_size() const { return std::ssize(spec_.hash.multipliers); }
  int64_t embedding_width() const { return std::ssize(spec_.hash.sizes) * spec_.width; }

  /// One of these must come before a look-up. A random row is computed from its number when it is
  /// read, so it takes no memory, and is the same whatever the model's seed.
  void open(std::vector<Part> parts, at::ScalarType dtype, NgramHash hash);
  void open_random() { open({}, at::kBFloat16, spec_.hash); }

  /// Some rows of the table, on the host.
  Tensor read(int64_t first_row, int64_t count) const;

  /// `windows` is int32 [rows, n-gram size], the tokens up to each row's own, with -1 before a
  /// sequence's start. Returns [rows, embedding width], on their device. In a GPU's decode step
  /// this thread does not wait for the tokens.
  Tensor look_up(const Tensor& windows, bool is_decode_step);

 private:
  int64_t row_bytes() const;
  void copy_row(int64_t row, char* to) const;
  void gather(const int32_t* windows, int64_t count, char* to) const;

  Spec spec_;
  std::vector<Part> parts_;
  at::ScalarType dtype_ = at::ScalarType::Undefined;

  // By rows. Graphs point to these, so none is ever dropped.
  std::map<int64_t, std::shared_ptr<ops::cuda::HostCall>> step_calls_;
};

}  // namespace inphase
