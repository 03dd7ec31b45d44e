// What is known to happen before what.
//
// Every kernel runs at once, on the host. To tell whether a GPU could have run two of them in the wrong order, each
// stream has a vector clock: for every stream, the last of its launches that is sure to be over before this stream's
// next one begins. The host has such a clock too.
//
//   stream 0    a1 ---- a2 ---- record ---- a3
//                                  \
//   stream 1    b1 -------------- wait ---- b2        b2 is after a1 and a2, but may overlap a3
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

namespace simulated {

using StreamId = int64_t;

struct Launch {
  StreamId stream;
  int64_t number;  // counts from 1 on each stream
};

class Clock {
 public:
  bool is_after(Launch launch) const {
    auto known = finished_.find(launch.stream);
    return known != finished_.end() && known->second >= launch.number;
  }

  void catch_up_with(const Clock& other) {
    for (auto [stream, number] : other.finished_) finished_[stream] = std::max(finished_[stream], number);
  }

  Launch tick(StreamId stream) { return {stream, ++finished_[stream]}; }

 private:
  std::map<StreamId, int64_t> finished_;
};

// Tensors are freed after static destructors have run, so shared state is never destroyed.
inline auto& state_lock = *new std::recursive_mutex;
inline auto& stream_clocks = *new std::map<StreamId, Clock>;
inline auto& host_clock = *new Clock;
inline int64_t launch_count = 0;  // on all streams

inline int device_count = 0;
inline thread_local int8_t current_device = 0;
inline thread_local StreamId current_stream = 0;

inline StreamId new_stream() {
  static StreamId last = 0;
  std::lock_guard lock(state_lock);
  return ++last;
}

// To Python, which takes the GIL: never call it with `state_lock` held. log.py has the kinds.
enum class Kind { launch, wait, race };
inline void (*listener)(Kind, const char* what, int64_t awaited_launch_count) = nullptr;

inline void report(Kind kind, const std::string& what, int64_t awaited_launch_count = 0) {
  listener(kind, what.c_str(), awaited_launch_count);
}

}  // namespace simulated
