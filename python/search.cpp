// The beam search: its options, one function for both back ends, and streams.
#include "cpu/search.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "cuda/search.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace w2v2;

namespace {

// Forwards to a Python object with the same methods, in which addresses are integers.
class PythonDevice : public Device {
 public:
  explicit PythonDevice(nb::handle self) : self_(self) {}

  u32 shared_bytes() override { return nb::cast<u32>(self_.attr("shared_bytes")); }
  void* allocate(u64 bytes) override { return pointer(self_.attr("allocate")(bytes)); }
  void* upload(std::string_view data) override { return pointer(self_.attr("upload")(view(data))); }
  void* mirror(std::string_view data) override { return pointer(self_.attr("mirror")(view(data))); }
  void launch(const char* kernel, std::string_view job, u32 blocks, u32 threads, u32 shared_bytes) override {
    self_.attr("launch")(kernel, view(job), blocks, threads, shared_bytes);
  }
  const void* download(const void* address, u64 bytes) override {
    return pointer(self_.attr("download")(reinterpret_cast<uintptr_t>(address), bytes));
  }

 private:
  static void* pointer(nb::handle address) { return reinterpret_cast<void*>(nb::cast<uintptr_t>(address)); }
  // Writable only because PyTorch takes no other arrays.
  static nb::object view(std::string_view data) {
    return nb::ndarray<nb::numpy, u8>(const_cast<char*>(data.data()), {data.size()}).cast(nb::rv_policy::reference);
  }

  nb::handle self_;
};

Format format_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  if (type.code == u8(Code::Bfloat) && type.bits == 16) return Format::kBfloat16;
  if (type.code == u8(Code::Float) && type.bits == 16) return Format::kFloat16;
  if (type == nb::dtype<float>()) return Format::kFloat32;
  if (type == nb::dtype<double>()) return Format::kFloat64;
  throw nb::value_error("logits must be float16, bfloat16, float32 or float64");
}

// `[clips, frames, tokens]`, or packed `[frames, tokens]`.
Batch batch_of(const nb::ndarray<nb::ro>& logits, const std::vector<u32>& lengths) {
  const bool packed = logits.ndim() == 2;
  if (!packed && (logits.ndim() != 3 || logits.shape(0) != lengths.size()))
    throw nb::value_error("logits have a wrong shape");
  const size_t frame_axis = logits.ndim() - 2, tokens = logits.shape(frame_axis + 1);
  if (logits.size() && tokens > 1 && logits.stride(frame_axis + 1) != 1)
    throw nb::value_error("a frame's logits must be adjacent");

  const i64 item = logits.itemsize();
  Batch batch{{}, logits.stride(frame_axis) * item, int(smaller<size_t>(tokens, 1 << 30)), format_of(logits.dtype())};
  u64 start = 0;
  for (const u32 length : lengths) {
    if (start + length > logits.shape(frame_axis)) throw nb::value_error("the lengths do not fit the logits");
    const i64 offset = logits.stride(0) * item * i64(packed ? start : batch.clips.size());
    batch.clips.push_back({static_cast<const char*>(logits.data()) + offset, length});
    start += packed ? length : 0;
  }
  return batch;
}

// An array of `rows` by the `Item`s in a `Row`, which takes the vector's memory.
template <class Item, class Row>
nb::object to_numpy(std::vector<Row>&& rows) {
  auto* kept = new std::vector<Row>(std::move(rows));
  const nb::capsule owner(kept, [](void* vector) noexcept { delete static_cast<std::vector<Row>*>(vector); });
  if (sizeof(Row) == sizeof(Item)) return nb::ndarray<nb::numpy, Item>(kept->data(), {kept->size()}, owner).cast();
  return nb::ndarray<nb::numpy, Item>(kept->data(), {kept->size(), sizeof(Row) / sizeof(Item)}, owner).cast();
}

nb::tuple flatten(const Results& results) {
  std::vector<i64> result_offsets{0}, run_offsets{0};
  std::vector<Scores> scores;
  std::vector<Run> runs;
  size_t count = 0;
  for (const auto& clip : results) {
    for (const Result& result : clip) count += result.runs.size();
  }
  runs.reserve(count);
  for (const auto& clip : results) {
    for (const Result& result : clip) {
      scores.push_back(result.scores);
      runs.insert(runs.end(), result.runs.begin(), result.runs.end());
      run_offsets.push_back(runs.size());
    }
    result_offsets.push_back(scores.size());
  }
  return nb::make_tuple(result_offsets, to_numpy<double>(std::move(scores)), to_numpy<int64_t>(std::move(run_offsets)),
                        to_numpy<int32_t>(std::move(runs)));
}

void require_on_host(const nb::ndarray<nb::ro>& logits) {
  if (logits.device_type() == nb::device::cuda::value) throw nb::value_error("the logits are not on the host");
}

nb::tuple search(const Pieces& pieces, const Lexicon* lexicon, const Hotwords* hotwords, const Options& options,
                 const nb::ndarray<nb::ro>& logits, const std::vector<u32>& lengths, int threads, nb::handle device) {
  const Request request{pieces, lexicon, hotwords, options};
  const Batch batch = batch_of(logits, lengths);
  if (!device.is_none()) {
    PythonDevice forwarding(device);
    return flatten(search_on_device(request, batch, forwarding));
  }
  require_on_host(logits);
  return flatten([&] {
    nb::gil_scoped_release unlocked;
    return search_on_cpu(request, batch, threads);
  }());
}

void open_stream(Stream* stream, const Pieces& pieces, const Lexicon* lexicon, const Hotwords* hotwords,
                 const Options& options) {
  new (stream) Stream({pieces, lexicon, hotwords, options});
}

void feed(Stream& stream, const nb::ndarray<nb::ro>& logits, u32 frames) {
  require_on_host(logits);
  const Batch piece = batch_of(logits, {frames});
  nb::gil_scoped_release unlocked;
  stream.feed(piece);
}

}  // namespace

void bind_search(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("beam_width", &Options::beam_width)
      .def_rw("n_best", &Options::n_best)
      .def_rw("beam_prune_logp", &Options::beam_prune_logp)
      .def_rw("token_min_logp", &Options::token_min_logp)
      .def_rw("alpha", &Options::alpha)
      .def_rw("beta", &Options::beta)
      .def_rw("unk_score_offset", &Options::unk_score_offset)
      .def_rw("hotword_weight", &Options::hotword_weight)
      .def_rw("lm_score_boundary", &Options::lm_score_boundary)
      .def_rw("prune_history", &Options::prune_history)
      .def_rw("prune_history_from", &Options::prune_history_from)
      .def_rw("worst_alignment", &Options::worst_alignment)
      .def("check", [](const Options& options) { check(options); });
  nb::class_<Stream>(module, "Stream")
      .def("__init__", open_stream, "pieces"_a, "lexicon"_a.none(), "hotwords"_a.none(), "options"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("feed", feed, "logits"_a.noconvert(), "frames"_a)
      .def("finish", [](Stream& stream) { return flatten({stream.finish()}); });

  module.def("search", search, "pieces"_a, "lexicon"_a.none(), "hotwords"_a.none(), "options"_a, "logits"_a.noconvert(),
             "lengths"_a, "threads"_a, "device"_a.none());
  module.def("kernel_sources", [] {
    nb::dict sources;
    for (const auto& [path, text] : kernel_sources()) sources[path] = nb::bytes(text.data(), text.size());
    return sources;
  });

  // Its arguments are the clip and the frame.
  static const nb::handle broken = nb::exception<NonFiniteLogits>(module, "BrokenFrame", PyExc_ValueError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const NonFiniteLogits& error) {
      PyErr_SetObject(broken.ptr(), nb::make_tuple(error.clip, error.frame).ptr());
    }
  });
}
