// The three interfaces through which torch's core finds a CUDA backend: device guard, generator and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "streams.h"

namespace simulated {

using c10::Device, c10::DeviceIndex, c10::Stream;

inline Device cuda_device(DeviceIndex index = -1) { return {c10::kCUDA, index < 0 ? current_device : index}; }

// Devices, streams and events. An event is a `Mark`, or null if it was never recorded.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return cuda_device(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = cuda_device(device.index()).index(); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream on(Device device, StreamId id) { return Stream(Stream::UNSAFE, cuda_device(device.index()), id); }
  Stream getStream(Device device) const override { return on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return on(device, 0); }
  Stream getNewStream(Device device, int /*priority*/) const override { return on(device, new_stream()); }
  Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override { return on(device, new_stream()); }
  Stream exchangeStream(Stream next) const override { return on(next.device(), std::exchange(current_stream, next.id())); }

  void synchronizeStream(const Stream& stream) const override { host_waits(mark(stream.id()), "Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { host_waits(mark_all_streams(), "torch.cuda.synchronize"); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream.id());
  }

  static Mark& mark_of(void* event) { return *static_cast<Mark*>(event); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Mark*>(event); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Mark;
    mark_of(*event) = mark(stream.id());
  }

  void block(void* event, const Stream& stream) const override {
    if (event) stream_waits(stream.id(), mark_of(event));
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(mark_of(event), "Event.synchronize");
  }

  // Asked whether work is over, the device always says yes.
  bool queryEvent(void* event) const override {
    if (event) host_learns_of(mark_of(event));
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    host_learns_of(mark(stream.id()));
    return true;
  }
};

// As on a GPU, the state is a seed and an offset, and each random kernel advances the offset.
class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(DeviceIndex index) : GeneratorImpl(cuda_device(index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t get_offset() const override { return state_.offset; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Tensor bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->state_ = state_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

// The CPU generator for one random kernel.
inline at::Generator next_draw(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  generator.set_offset(generator.get_offset() + 4);
  auto state = c10::str(generator.current_seed(), " ", generator.get_offset());
  return at::detail::createCPUGenerator(std::hash<std::string>()(state));
}

inline auto& default_generators = *new std::vector<at::Generator>;  // those in `torch.cuda.default_generators`

inline const at::Generator& default_generator(DeviceIndex index) {
  return default_generators.at(cuda_device(index).index());
}

struct CUDAHooks : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == getCurrentDevice(); }
  Device getDeviceFromPtr(void*) const override { return cuda_device(); }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
};

}  // namespace simulated
