// From checked arguments to the terms of schedule.h.
#pragma once

#include "hopkern/attention.h"
#include "ops/attention/schedule.h"

namespace hopkern::attn {

// `count`, or a ValueError if it is past the limit.
int bounded(const char* what, int64_t count, int64_t limit);

int64_t count_sequences(const AttentionArgs& args);

// There must be at least one KV head.
Geometry geometry_of(const AttentionArgs& args);

}  // namespace hopkern::attn
