// The full softmax's log-probabilities alone, for which no logit has to be kept.
#pragma once

#include "full_softmax.h"

namespace charcnn {

void score_targets(const Context& context, const FullSoftmax& op);

}  // namespace charcnn
