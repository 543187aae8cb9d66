// One pass through a sparse network: where it runs, how its results are sized, and its fault report.
//
// The sparse layers are templates over a backend, which supplies the tensor type, memory and calls. Users meet
// them through the aliases of <tenon/sparse.hpp> and <tenon/torch/sparse.hpp>.
#pragma once

#include <tenon/sparse/window.hpp>

namespace tenon::sparse {

// Copies share one frame.
template <class Backend>
class BasicFrame {
 public:
  using Tensor = typename Backend::Tensor;

  // Every result has exactly its own number of rows, and every fault is thrown by the call that caused it.
  // Both need a wait for the GPU wherever new sites are made.
  explicit BasicFrame(Backend backend) : backend_(std::move(backend)) {}

  // The same, and raises `capacities`, which must outlive the frame's calls, to the counts that it sees.
  static BasicFrame calibrating(Backend backend, Capacities& capacities) {
    auto args = tenon::detail::sized<tenon_sparse_frame_create_args>();
    args.observe_context = &capacities.counts;
    args.observe = [](void* context, size_t list, int64_t count) {
      auto& counts = *static_cast<std::vector<int64_t>*>(context);
      try {
        counts.resize(std::max(counts.size(), list + 1));
        counts[list] = std::max(counts[list], count);
      } catch (const std::bad_alloc&) {  // a frame with too few capacities says so
      }
    };
    return {std::move(backend), args};
  }

  // Never waits, so it can be captured in a graph: counts stay on the device and results have their capacity's
  // rows. Call check() before trusting them. Make the frame inside the capture, so that each replay clears it.
  static BasicFrame no_wait(Backend backend, Capacities capacities) {
    auto args = tenon::detail::sized<tenon_sparse_frame_create_args>();
    args.flags = TENON_SPARSE_FRAME_NO_WAIT, args.device = backend.device();
    args.counts = capacities.counts.data(), args.list_count = capacities.counts.size(), args.margin = capacities.margin;
    return {std::move(backend), args};
  }

  // Waits for the GPU and throws the frame's first fault.
  void check() const {
    if (!waits())
      backend_.run(tenon_sparse_report_check, *static_cast<const tenon_tensor*>(Backend::describe("report", report_)));
  }

  const Backend& backend() const { return backend_; }
  bool waits() const { return !report_.defined(); }

  // Internal: null and undefined in a plain frame.
  const tenon_sparse_frame* handle() const { return handle_.get(); }
  const Tensor& report() const { return report_; }

 private:
  BasicFrame(Backend backend, tenon_sparse_frame_create_args args) : backend_(std::move(backend)) {
    tenon_sparse_frame* handle = nullptr;
    tenon_array* report = nullptr;
    args.frame = &handle, args.report = &report;
    backend_.run(tenon_sparse_frame_create, args);
    handle_ = {handle, tenon_sparse_frame_destroy};
    report_ = backend_.adopt(tenon::detail::held(report));
  }

  Backend backend_;
  std::shared_ptr<tenon_sparse_frame> handle_;
  Tensor report_;
};

}  // namespace tenon::sparse
