// The shared library: it registers the backend when it is loaded, and has the functions that Python calls.
#include "collectives.h"
#include "operators.h"

namespace at {
using simulated::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, simulated::DeviceGuard);

using namespace simulated;

// Tensors, storages and generators come as the pointers in their `_cdata`.
static at::Tensor tensor_at(c10::TensorImpl* pointer) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(pointer));
}

extern "C" {

void start(int devices, decltype(listener) python) {
  device_count = devices;
  listener = python;
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_operators();
  register_collectives();
}

void add_default_generator(c10::GeneratorImpl* generator) {
  default_generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int64_t allocated_bytes() { return live_bytes; }
int64_t peak_allocated_bytes() { return peak_bytes; }
void reset_peak() { peak_bytes = live_bytes; }

void record_stream_of(c10::TensorImpl* tensor, StreamId stream) { record_stream(tensor->storage().data_ptr(), stream); }

void resize_storage(c10::StorageImpl* storage, int64_t size) {
  c10::DeviceGuard on_its_device(storage->device());
  c10::DataPtr resized = device_allocator.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage->nbytes())) std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(size);
}

// For a kernel whose body is in Python. Those of `tensors` from the `first_written` on are its outputs.
void launch_kernel(const char* name, c10::TensorImpl** tensors, int count, int first_written) {
  Operands operands;
  for (int i = 0; i < count; i++) operands.push_back({tensor_at(tensors[i]), i >= first_written});
  launch(name, current_stream, operands);
}
}
