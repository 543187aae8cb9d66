// One pass through a sparse network: where it runs, how its results are sized, and its fault report.
//
// The sparse layers are templates over a backend, which supplies the tensor type, memory and calls. Users meet
// them through the aliases of <tenon/sparse.hpp> and <tenon/torch/sparse.hpp>.
#pragma once

#include <cmath>
#include <tenon/sparse/window.hpp>

namespace tenon::sparse {

// Copies share one frame. It is for one thread at a time.
template <class Backend>
class BasicFrame {
 public:
  using Tensor = typename Backend::Tensor;

  // Every result has exactly its own number of rows, and every fault is thrown by the call that caused it.
  // Both need a wait for the GPU wherever new sites are made.
  explicit BasicFrame(Backend backend) : state_(std::make_shared<State>(State{std::move(backend)})) {}

  // The same, and raises `capacities`, which must outlive the frame's calls, to the counts that it sees.
  static BasicFrame calibrating(Backend backend, Capacities& capacities) {
    BasicFrame frame(std::move(backend));
    frame.state_->calibrated = &capacities;
    return frame;
  }

  // Never waits, so it can be captured in a graph: counts stay on the device and results have their capacity's
  // rows. Call check() before trusting them. Make the frame inside the capture, so that each replay clears it.
  static BasicFrame no_wait(Backend backend, Capacities capacities) {
    BasicFrame frame(std::move(backend));
    frame.state_->waits = false, frame.state_->capacities = std::move(capacities);
    frame.report();
    return frame;
  }

  // Waits for the GPU and throws the frame's first fault.
  void check() const {
    if (!state_->report.defined()) return;
    const tenon_exec exec = backend().exec();
    Backend::call(tenon_sparse_report_check, &exec, Backend::describe("report", state_->report));
  }

  const Backend& backend() const { return state_->backend; }
  bool waits() const { return state_->waits; }

  // Internal: the rest serves the layers.

  // For a frame that will not be checked, which then saves the launch that clears its report.
  const BasicFrame& ignoring_faults() const {
    state_->report = backend().empty({TENON_SPARSE_REPORT_SIZE}, DType::int64);
    return *this;
  }

  const Tensor& report() const {
    if (!state_->report.defined()) {
      const Tensor report = backend().empty({TENON_SPARSE_REPORT_SIZE}, DType::int64);
      const tenon_exec exec = backend().exec();
      Backend::call(tenon_sparse_report_clear, &exec, Backend::describe("report", report));
      state_->report = report;
    }
    return state_->report;
  }

  // Throws the fault of the calls so far, if this frame waits, and then starts a new report.
  void check_if_waiting() const {
    try {
      if (waits()) check();
    } catch (...) {
      state_->report = Tensor();
      throw;
    }
  }

  // The capacity and expected count of the next list of sites, which cannot have more than `most`.
  std::pair<int64_t, int64_t> next_room(int64_t most) const {
    const size_t index = state_->lists++;
    if (waits()) return {most, 0};
    const Capacities& given = state_->capacities;
    if (index >= given.counts.size()) {
      Backend::refuse("the frame makes more lists of sites than its " + std::to_string(given.counts.size()) +
                      " capacities; calibrate them on the same network");
    }
    const double room = std::ceil(static_cast<double>(given.counts[index]) * given.margin);
    return {room < static_cast<double>(most) ? static_cast<int64_t>(room) : most, given.counts[index]};
  }

  // The count of the list that was last given room.
  void saw(int64_t count) const {
    if (!state_->calibrated) return;
    auto& counts = state_->calibrated->counts;
    counts.resize(std::max(counts.size(), state_->lists));
    counts[state_->lists - 1] = std::max(counts[state_->lists - 1], count);
  }

 private:
  struct State {
    Backend backend;
    Tensor report{};
    bool waits = true;
    Capacities capacities{};
    Capacities* calibrated = nullptr;
    size_t lists = 0;
  };

  std::shared_ptr<State> state_;
};

}  // namespace tenon::sparse
