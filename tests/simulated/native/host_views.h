// For the length of one call, a device tensor is seen as a CPU tensor over the same bytes.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/List.h>

#include "memory.h"

namespace simulated {

// `value` with each of its tensors replaced, inside lists too.
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, Function&& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(replace(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

inline void take_layout(const at::Tensor& tensor, const at::Tensor& from) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  take_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// CPU kernels ask whether two operands are one tensor, or share a storage. The views keep both facts.
class HostViews {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) return host;
    }
    return tensors_.emplace_back(tensor, tensor_over(host_storage(tensor.storage()), tensor)).second;
  }

  // A result of the CPU kernel: one of its operands, a view of one, or new memory.
  at::Tensor to_device(const at::Tensor& result) {
    if (!result.is_cpu()) return result;
    for (auto& [device, host] : tensors_) {
      if (host.is_same(result)) return device;
    }
    for (auto& [device, host] : storages_) {
      if (host.is_alias_of(result.storage())) return tensor_over(device, result);
    }
    const c10::Storage& host = result.storage();
    c10::Storage device(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, false), &device_allocator, true);
    storages_.emplace_back(device, host);
    return tensor_over(device, result);
  }

  // A kernel may have resized its `out=`.
  void follow_resizes() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(adopt(host, false));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      if (device.sizes() != host.sizes() || device.strides() != host.strides()) take_layout(device, host);
    }
  }

 private:
  c10::Storage host_storage(const c10::Storage& storage) {
    for (auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) return host;
    }
    c10::DataPtr borrowed(storage.mutable_data(), c10::kCPU);
    c10::Storage host(
        c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetAllocator(c10::kCPU), true);
    return storages_.emplace_back(storage, host).second;
  }

  // The device's, then the host's.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
};

}  // namespace simulated
