#pragma once

#include <string>

namespace charcnn {

// Why the current device cannot run this build's kernels; empty if it can.
std::string obstacle();

}  // namespace charcnn
