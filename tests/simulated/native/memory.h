// Device memory and pinned memory. Both are the host's, and each block remembers the launches that have used it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/alloc_cpu.h>

#include <set>
#include <vector>

#include "order.h"

namespace simulated {

struct Access {
  Launch launch;
  std::string kernel;
  int64_t begin, end;  // bytes
  bool writes;
  bool by_earlier_owner = false;  // to memory that was freed, and that the allocator may have handed out again
};

struct Block {
  c10::Storage bytes;  // on the host
  bool pinned;
  StreamId pool;                // the stream that was current when it was allocated
  std::vector<Access> accesses;  // those that may still be running
  std::set<StreamId> recorded;  // by record_stream: the allocator waits for these before it reuses the block
};

inline int64_t live_bytes = 0, peak_bytes = 0;
inline auto& pinned_blocks = *new std::map<const char*, Block*>;  // by their first byte

// torch's allocator gives a freed block to the next tensor of the same stream at once, though another stream may still
// be using it. Freeing early is no fault in itself: it is one if the next owner does not wait for that other stream.
// So each pool keeps the last such use by each other stream, and every new block of the pool inherits them.
inline auto& uses_of_freed_blocks = *new std::map<StreamId, std::map<StreamId, Access>>;

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard lock(state_lock);
  if (block->pinned) {  // the host allocator waits for every copy by itself
    pinned_blocks.erase(static_cast<const char*>(block->bytes.data()));
    return;
  }
  live_bytes -= block->bytes.nbytes();
  for (Access& access : block->accesses) {
    StreamId user = access.launch.stream;
    if (user == block->pool || block->recorded.contains(user)) continue;
    auto [last, is_new] = uses_of_freed_blocks[block->pool].try_emplace(user, access);
    if (last->second.launch.number < access.launch.number) last->second = access;
  }
}

// Host memory becomes the device's, or pinned, where it is.
inline c10::DataPtr adopt(c10::Storage bytes, bool pinned) {
  auto* block = new Block{std::move(bytes), pinned, current_stream};
  void* data = block->bytes.mutable_data();
  int64_t size = block->bytes.nbytes();
  std::lock_guard lock(state_lock);
  if (pinned) {
    pinned_blocks[static_cast<const char*>(data)] = block;
    return {data, block, free_block, c10::kCPU};
  }
  peak_bytes = std::max(peak_bytes, live_bytes += size);
  for (auto& [user, use] : uses_of_freed_blocks[current_stream]) {
    if (!stream_clocks[current_stream].is_after(use.launch)) {
      block->accesses.push_back({use.launch, use.kernel, 0, size, use.writes, true});
    }
  }
  return {data, block, free_block, c10::Device(c10::kCUDA, current_device)};
}

class Allocator : public c10::Allocator {
 public:
  explicit Allocator(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    return adopt(c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetAllocator(c10::kCPU)), pinned_);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

 private:
  bool pinned_;
};

inline auto& device_allocator = *new Allocator(false);
inline auto& pinned_allocator = *new Allocator(true);

// Null for pageable host memory.
inline Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(free_block); }

inline Block* block_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? block_of(tensor.storage().data_ptr()) : nullptr;
}

inline bool is_pinned(const void* pointer) {
  std::lock_guard lock(state_lock);
  auto* byte = static_cast<const char*>(pointer);
  auto next = pinned_blocks.upper_bound(byte);
  if (next == pinned_blocks.begin()) return false;
  auto [first_byte, block] = *std::prev(next);
  return byte < first_byte + block->bytes.nbytes();
}

inline void record_stream(const c10::DataPtr& data, StreamId stream) {
  std::lock_guard lock(state_lock);
  if (Block* block = block_of(data)) block->recorded.insert(stream);
}

}  // namespace simulated
