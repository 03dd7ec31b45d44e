// Where a CUDA operator differs from its CPU kernel: what it refuses, and when it makes the host wait.
// These rules follow ATen's CUDA sources. No GPU has confirmed them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace simulated {

using Names = std::set<std::string_view>;

// These only change sizes and strides, so their CPU kernels serve as they are.
inline const Names VIEWS = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "set_", "is_set_to"};

// Beside the pointwise operators and the backwards, these accept a CPU tensor with no axes.
inline const Names TAKE_HOST_SCALARS = {
    "fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where", "lerp_", "mse_loss",
    "floor_divide", "floor_divide_", "__lshift__", "__rshift__", "eq_", "ne_", "lt_", "le_", "gt_", "ge_",
    "_fused_adam_", "_fused_adamw_"};

// The result is a number for the host, or has a size that depends on the values.
inline const Names READ_BACK = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
    "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"};

inline const Names MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"};

// Above this, the driver may make the host wait for an asynchronous copy from pageable memory.
constexpr size_t LARGEST_STAGED_COPY = 64 * 1024;

struct Call {
  const c10::OperatorHandle& op;
  std::string name;  // without "aten::"
  c10::ArrayRef<c10::IValue> arguments;

  bool indexes() const { return name == "index" || name == "_index_put_impl_"; }  // its second argument is the index

  bool writes(size_t argument) const {
    const c10::AliasInfo* alias = op.schema().arguments()[argument].alias_info();
    return alias && alias->isWrite();
  }
};

inline void check_host_operand(const Call& call, size_t argument, const at::Tensor& tensor) {
  if (call.name == "copy_" || (call.indexes() && argument == 1)) return;
  TORCH_CHECK(
      !(call.indexes() && argument == 0), "indices should be either on cpu or on the same device as the indexed tensor");
  bool takes_scalars =
      call.op.hasTag(at::Tag::pointwise) || call.name.ends_with("_backward") || TAKE_HOST_SCALARS.contains(call.name);
  TORCH_CHECK(
      takes_scalars && tensor.dim() == 0 && !call.writes(argument),
      call.name, ": Expected all tensors to be on the same device, but found at least two devices, cuda and cpu!");
}

inline void check_device_operand(const Call& call, const at::Tensor& tensor, std::optional<c10::Device> others) {
  TORCH_CHECK(
      call.name == "copy_" || others.value_or(tensor.device()) == tensor.device(),
      call.name, ": Expected all tensors to be on the same device, but found ", *others, " and ", tensor.device());
  TORCH_CHECK(
      !tensor.numel() || tensor.storage().nbytes(),
      call.name, ": CUDA error: an illegal memory access was encountered, because the storage was freed");
  TORCH_CHECK(
      !(MATRIX_PRODUCTS.contains(call.name) && c10::isIntegralType(tensor.scalar_type(), true)),
      call.name, "_cuda is not implemented for ", tensor.scalar_type());
}

inline std::vector<std::string> waits_of_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_cuda() == from.is_cuda() || !to.numel()) return {};
  const at::Tensor& on_host = to.is_cuda() ? from : to;
  std::string copy = to.is_cuda() ? "copy to the device" : "copy to the host";
  if (!non_blocking) return {"a blocking " + copy};
  bool is_staged = to.is_cuda() && on_host.nbytes() <= LARGEST_STAGED_COPY;
  if (block_of(on_host) || is_staged) return {};
  return {"a pageable " + copy};
}

inline std::vector<std::string> waits_of_indexing(const Call& call) {
  std::vector<std::string> waits;
  size_t indices = 0;
  for (const c10::IValue& entry : call.arguments[1].toListRef()) {
    if (!entry.isTensor() || !entry.toTensor().defined()) continue;
    const at::Tensor& index = entry.toTensor();
    indices++;
    if (index.is_cpu() && index.numel()) waits.push_back("indexing by a tensor on the host");
    if (index.is_cuda() && index.scalar_type() == c10::kBool) waits.push_back("indexing by a mask");
  }
  // `x[mask] = 3` runs as masked_fill_.
  bool fills = call.name != "index" && indices == 1 && call.arguments[2].toTensor().is_cpu();
  if (fills) std::erase(waits, "indexing by a mask");
  return waits;
}

// One reason for each time that the host waits for the current stream.
inline std::vector<std::string> waits_of(const Call& call) {
  auto& arguments = call.arguments;
  if (call.name == "copy_") return waits_of_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  if (call.indexes()) return waits_of_indexing(call);
  bool lacks_output_size = call.name == "repeat_interleave" && arguments[1].isNone();
  if (READ_BACK.contains(call.name) || lacks_output_size) return {call.name};
  return {};
}

}  // namespace simulated
