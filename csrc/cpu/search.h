// The C++ back end: each thread searches whole clips, as a team of one.
#pragma once

#include <memory>

#include "../search/request.h"

namespace w2v2 {

// Uses at most `threads`, the caller's included, and fewer where there is too little work to pay for starting them.
Results search_on_cpu(const Request& request, const Batch& batch, int threads);

class Worker;

// The search of one clip whose logits come in consecutive pieces. It keeps none of them, and finds what a search of the
// whole clip would. The request's tables must outlive it.
class Stream {
 public:
  explicit Stream(const Request& request);
  ~Stream();

  // Takes the batch's clips as the next pieces. A piece that throws is not taken.
  void feed(const Batch& pieces);
  // The results, from the best down. The stream is then as new.
  std::vector<Result> finish();

 private:
  const Request request_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace w2v2
