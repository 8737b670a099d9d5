// The C++ back end: each thread searches whole clips, as a team of one.
#pragma once

#include "../search/request.h"

namespace w2v2 {

// Uses at most `threads`, the caller's included, and fewer where there is too little work to pay for starting them.
Results search_on_cpu(const Request& request, const Batch& batch, int threads);

}  // namespace w2v2
