// The CUDA kernel of every ATen operator: check the rules, run the CPU kernel on host views, and log a launch.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "backend.h"
#include "host_views.h"
#include "rules.h"

namespace simulated {

inline void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

class Operator {
 public:
  Operator(const c10::OperatorHandle& op, c10::Stack* stack)
      : stack_(stack),
        call_{op, op.schema().name().substr(std::size("aten::") - 1), torch::jit::last(stack, formals(op).size())} {}

  void run() {
    std::vector<std::string> waits = waits_of(call_);
    move_arguments_to_host();
    c10::DeviceGuard on_its_device(device_.value_or(cuda_device()));
    {  // a CPU kernel may call other operators, which no mode, autocast or autograd must see
      c10::impl::ExcludeDispatchKeyGuard plain(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks);
      run_cpu_kernel(call_.op, stack_);
    }
    views_.follow_resizes();
    if (call_.name == "copy_") {
      finish_copy(/*is_asynchronous=*/waits.empty());
    } else {
      move_results_to_device();
      if (!call_.name.starts_with("empty")) launch(call_.name, current_stream, operands_);
    }
    for (auto& why : waits) host_waits(mark(current_stream), why);
  }

 private:
  static const std::vector<c10::Argument>& formals(const c10::OperatorHandle& op) { return op.schema().arguments(); }

  void move_arguments_to_host() {
    size_t count = call_.arguments.size();
    for (size_t i = 0; i < count; i++) {
      c10::IValue& argument = torch::jit::peek(stack_, i, count);
      const std::string& name = formals(call_.op)[i].name();
      if (argument.isDevice() && argument.toDevice().is_cuda()) {
        device_ = cuda_device(argument.toDevice().index());
        argument = Device(c10::kCPU);
      } else if (name == "pin_memory") {
        TORCH_CHECK(argument.isNone() || !argument.toBool(), "Only dense CPU tensors can be pinned");
      } else if (name == "generator") {
        argument = next_draw(argument.isNone() ? default_generator(device_ ? device_->index() : -1) : argument.toGenerator());
      } else {
        argument = map_tensors(argument, [&](const at::Tensor& tensor) { return operand(i, tensor); });
      }
    }
  }

  at::Tensor operand(size_t argument, const at::Tensor& tensor) {
    if (tensor.is_cuda()) {
      check_device_operand(call_, tensor, device_);
      device_ = tensor.device();
    } else {
      check_host_operand(call_, argument, tensor);
      // The device itself sees pinned memory in stream order. If that order is missing, `launch` reports the race.
      if (block_of(tensor)) deliver_if([&](const Delivery& delivery) { return overlap(delivery.to, tensor); });
    }
    operands_.push_back({tensor, call_.writes(argument)});
    return views_.to_host(tensor);
  }

  static bool overlap(const at::Tensor& a, const at::Tensor& b) {
    return a.is_alias_of(b) && conflict(access_to({a, true}, {}, ""), access_to({b, true}, {}, ""));
  }

  void move_results_to_device() {
    size_t count = call_.op.schema().returns().size();
    for (size_t i = 0; i < count; i++) {
      c10::IValue& result = torch::jit::peek(stack_, i, count);
      result = map_tensors(result, [&](const at::Tensor& tensor) {
        return operands_.emplace_back(views_.to_device(tensor), true).tensor;
      });
    }
  }

  void finish_copy(bool is_asynchronous) {
    const at::Tensor& to = operands_[0].tensor;
    stack_->back() = to;
    Launch copy = launch("copy_", current_stream, operands_);
    if (is_asynchronous && to.is_cpu() && to.numel()) {
      c10::impl::ExcludeDispatchKeyGuard unobserved(c10::python_ks);
      hold_back(to, copy);
    }
  }

  c10::Stack* stack_;
  Call call_;
  std::optional<Device> device_;
  HostViews views_;
  Operands operands_;
};

inline void run_operator(const c10::OperatorHandle& op, c10::Stack* stack) { Operator(op, stack).run(); }

inline void run_copy(const c10::OperatorHandle& op, c10::Stack* stack) {
  bool to_meta = torch::jit::peek(stack, 0, 3).toTensor().is_meta();
  to_meta ? torch::jit::drop(stack, 2) : run_operator(op, stack);
}

// Operators without a CPU kernel of their own are composite, and reach these through their parts.
inline void register_operators() {
  using torch::CppFunction;
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    bool is_view = VIEWS.contains(std::string_view(name.name).substr(std::size("aten::") - 1));
    library.impl(
        c10::toString(name).c_str(),
        is_view ? CppFunction::makeFromBoxedFunction<run_cpu_kernel>() : CppFunction::makeFromBoxedFunction<run_operator>());
  }
  // These are composite too, but choose a backend by the device.
  library.impl("copy_", CppFunction::makeFromBoxedFunction<run_copy>());
  library.impl("convolution", CppFunction::makeFromBoxedFunction<run_operator>());
  library.impl("convolution_backward", CppFunction::makeFromBoxedFunction<run_operator>());
}

}  // namespace simulated
