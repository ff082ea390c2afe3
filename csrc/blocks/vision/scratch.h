// The parts of a call's one allocation. A branch's parameters are made while the other branch's
// last product still runs, so they share no memory with anything that it uses.
#pragma once

#include <cstdint>

#include "blocks/vision/workspace.h"
#include "ops/linear_input/entries.h"

namespace hopkern::vision {

class Scratch {
 public:
  struct Sizes {
    int64_t rows = 0;
    int64_t attention = 0;
    int64_t mlp = 0;

    [[nodiscard]] int64_t total() const { return kTermsBytes + rows + attention + mlp; }
  };

  // With no memory, it only finds its sizes.
  explicit Scratch(Device device) : Scratch(device, nullptr, {}) {}

  Scratch(Device device, char* memory, const Sizes& sizes)
      : rows(device, at(memory, kTermsBytes)),
        attention(device, at(memory, kTermsBytes + sizes.rows)),
        mlp(device, at(memory, kTermsBytes + sizes.rows + sizes.attention)),
        device_(device),
        memory_(memory) {}

  // For the bound on a block's hidden layer, which is begun before the previous block has ended.
  [[nodiscard]] Tensor terms(size_t block) const {
    return Tensor::contiguous(at(memory_, block % 2 == 0 ? 0 : kTermsBytes / 2), DType::kFloat32,
                              device_, {ResultBound::kTerms});
  }

  void free_all() {
    for (Workspace* each : {&rows, &attention, &mlp}) each->free_since(0);
  }

  [[nodiscard]] Sizes sizes() const { return {rows.peak(), attention.peak(), mlp.peak()}; }

  Workspace rows;       // for what depends on x
  Workspace attention;  // for the parameters of each branch
  Workspace mlp;

 private:
  static constexpr int64_t kTermsBytes = 512;

  static char* at(char* memory, int64_t offset) {
    return memory == nullptr ? nullptr : memory + offset;
  }

  Device device_;
  char* memory_;
};

}  // namespace hopkern::vision
