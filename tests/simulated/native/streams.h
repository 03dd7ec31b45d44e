// Launching a kernel, which may race with another, and making the host wait for one.
#pragma once

#include <ATen/ops/empty.h>

#include "memory.h"

namespace simulated {

struct Operand {
  at::Tensor tensor;
  bool written;
};
using Operands = std::vector<Operand>;

// From a strided tensor's first byte to its last, gaps included.
inline Access access_to(const Operand& operand, Launch launch, const std::string& kernel) {
  const at::Tensor& tensor = operand.tensor;
  int64_t first = tensor.storage_offset(), last = first, size = tensor.itemsize();
  for (int axis = 0; axis < tensor.dim(); axis++) last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return {launch, kernel, first * size, (last + 1) * size, operand.written};
}

inline bool conflict(const Access& a, const Access& b) {
  return (a.writes || b.writes) && a.begin < b.end && b.begin < a.end;
}

// Whatever would race with `earlier` would race with `later` too.
inline bool supersedes(const Access& later, const Access& earlier) {
  return later.launch.stream == earlier.launch.stream && (later.writes || !earlier.writes) &&
         later.begin <= earlier.begin && earlier.end <= later.end;
}

inline std::string describe(const Access& access) {
  return c10::str(access.kernel, access.writes ? " writes" : " reads", " on stream ", access.launch.stream);
}

inline Launch launch(const std::string& kernel, StreamId stream, const Operands& operands) {
  std::set<std::string> races;
  Launch launched;
  {
    std::lock_guard lock(state_lock);
    launch_count++;
    Clock& clock = stream_clocks[stream];
    clock.catch_up_with(host_clock);
    launched = clock.tick(stream);
    for (const Operand& operand : operands) {
      Block* block = block_of(operand.tensor);
      if (!block || !operand.tensor.numel()) continue;
      Access access = access_to(operand, launched, kernel);
      for (const Access& other : block->accesses) {
        if (!conflict(access, other) || clock.is_after(other.launch)) continue;
        auto memory = other.by_earlier_owner ? " memory that was freed while " : " what ";
        races.insert(describe(access) + memory + describe(other));
      }
      std::erase_if(block->accesses, [&](const Access& other) {
        return host_clock.is_after(other.launch) || supersedes(access, other);
      });
      block->accesses.push_back(access);
    }
  }
  report(Kind::launch, kernel);
  for (auto& race : races) report(Kind::race, race);
  return launched;
}

// A copy to pinned memory arrives only once the host has waited for it. Until then the host reads nonsense there.
struct Delivery {
  at::Tensor to, values;
  Launch copy;
};
inline auto& deliveries = *new std::vector<Delivery>;

inline void hold_back(const at::Tensor& pinned, Launch copy) {
  at::AutoDispatchBelowADInplaceOrView plain;
  at::Tensor values = at::empty(pinned.sizes(), pinned.options()).copy_(pinned);
  pinned.is_floating_point() ? pinned.fill_(NAN) : pinned.bitwise_not_();
  std::lock_guard lock(state_lock);
  deliveries.push_back({pinned, values, copy});
}

template <typename Predicate>
void deliver_if(Predicate is_due) {
  std::vector<Delivery> due;
  {
    std::lock_guard lock(state_lock);
    std::copy_if(deliveries.begin(), deliveries.end(), std::back_inserter(due), is_due);
    std::erase_if(deliveries, is_due);
  }
  c10::impl::ExcludeDispatchKeyGuard unobserved(c10::python_ks);
  at::AutoDispatchBelowADInplaceOrView plain;
  for (auto& delivery : due) delivery.to.copy_(delivery.values);
}

// A point in a stream, as an event records it.
struct Mark {
  Clock clock;
  int64_t launch_count;
};

inline Mark mark(StreamId stream) {
  std::lock_guard lock(state_lock);
  return {stream_clocks[stream], launch_count};
}

inline Mark mark_all_streams() {
  std::lock_guard lock(state_lock);
  Mark all{{}, launch_count};
  for (auto& [stream, clock] : stream_clocks) all.clock.catch_up_with(clock);
  return all;
}

inline void stream_waits(StreamId stream, const Mark& mark) {
  std::lock_guard lock(state_lock);
  stream_clocks[stream].catch_up_with(mark.clock);
}

inline void host_learns_of(const Mark& mark) {
  {
    std::lock_guard lock(state_lock);
    host_clock.catch_up_with(mark.clock);
  }
  deliver_if([](const Delivery& delivery) { return host_clock.is_after(delivery.copy); });
}

inline void host_waits(const Mark& mark, const std::string& why) {
  host_learns_of(mark);
  report(Kind::wait, why, mark.launch_count);
}

}  // namespace simulated
