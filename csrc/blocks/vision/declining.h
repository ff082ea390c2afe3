// How a sequence of operators says that one of them has no kernel for its part.
#pragma once

#include "core/dispatch.h"
#include "hopkern/error.h"

namespace hopkern::vision {

// Calls body(a context in which the first operator to decline ends the sequence).
template <class Body>
void run_or_decline(const Context& context, Body body) {
  Context throwing = context;
  throwing.declined = nullptr;
  try {
    body(throwing);
  } catch (const Unsupported& error) {
    decline(context, error.what());
  }
}

}  // namespace hopkern::vision
