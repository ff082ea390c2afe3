// For one image, a block's checks and launches take the host longer than the GPU takes to run them.
// But the launches depend only on the addresses, shapes and numbers among its arguments, and a
// model's calls repeat those. So a call that keeps coming is recorded, and then is one launch.
//
// A graph holds addresses alone, and runs only for a call that has just passed the very same ones.
#pragma once

#include <cstdint>
#include <functional>

#include "blocks/vision/block.h"

namespace hopkern::vision {

struct Launches {
  std::function<int64_t()> scratch_bytes;
  std::function<void(const Context& context, char* scratch)> run;
};

void run_or_replay(const Context& context, const BlockArgs& args, const Launches& launches);

}  // namespace hopkern::vision
