// NCCL's part. gloo carries the bytes, but each operation is a launch on the stream that NCCL would use:
// the caller's for a blocking collective, and else one of the group's own.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include "backend.h"
#include "host_views.h"

namespace simulated {

// Waiting for it makes the current stream wait, and not the host.
class Work : public c10d::Work {
 public:
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    finish_transfer();
    stream_waits(current_stream, end);
    views = {};  // they kept the tensors alive
    return true;
  }

  void finish_transfer() {
    if (auto pending = std::exchange(transfer, {})) pending->wait();
  }

  bool isCompleted() override { return !transfer; }
  std::vector<at::Tensor> result() override { return outputs; }

  // A future records an event on the stream where it completes, for its callbacks to wait on.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{cuda_device()});
    StreamId callers = std::exchange(current_stream, stream);
    future->markCompleted(outputs);
    current_stream = callers;
    return future;
  }

  c10::intrusive_ptr<c10d::Work> transfer;  // gloo's
  HostViews views;
  std::vector<at::Tensor> outputs;
  StreamId stream;
  Mark end;
};

inline void check_nccl_operand(const at::Tensor& tensor, bool is_message) {
  TORCH_CHECK(tensor.is_cuda(), "NCCL: Tensors must be CUDA and dense");
  TORCH_CHECK(is_message ? tensor.is_non_overlapping_and_dense() : tensor.is_contiguous(), "NCCL: Tensors must be contiguous");
  TORCH_CHECK(
      tensor.scalar_type() != c10::kShort && tensor.scalar_type() != c10::kUInt64,
      "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
}

inline StreamId stream_of_group(const c10::IValue& group) {
  static auto& streams = *new std::map<void*, StreamId>;
  std::lock_guard lock(state_lock);
  StreamId& stream = streams[group.toObjectRef().getSlot(0).toCapsule().get()];
  return stream = stream ? stream : new_stream();
}

// torch's own, which hand the tensors to the group's backend for CUDA. nccl.py makes that gloo.
inline auto& backend_kernels = *new std::map<std::string, c10::SafeKernelFunction>;

inline void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  std::string name = schema.name().substr(std::size("c10d::") - 1);
  size_t count = schema.arguments().size();
  bool is_message = name == "send" || name == "recv_";

  auto work = c10::make_intrusive<Work>();
  auto blocks = schema.argumentIndexWithName("async_op");
  auto& group = torch::jit::peek(stack, *schema.argumentIndexWithName("process_group"), count);
  work->stream = blocks && !torch::jit::peek(stack, *blocks, count).toBool() ? current_stream : stream_of_group(group);

  Operands operands;
  for (size_t i = 0; i < count; i++) {
    c10::IValue& argument = torch::jit::peek(stack, i, count);
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      check_nccl_operand(tensor, is_message);
      bool is_output = i == 0 && name != "send";
      operands.push_back({tensor, is_output});
      if (is_output) work->outputs.push_back(tensor);
      record_stream(tensor.storage().data_ptr(), work->stream);  // torch keeps NCCL's operands from early reuse
      return work->views.to_host(tensor);
    });
  }
  stream_waits(work->stream, mark(current_stream));
  launch("nccl " + name, work->stream, operands);
  work->end = mark(work->stream);

  {
    c10::impl::ExcludeDispatchKeyGuard unobserved(c10::python_ks);
    backend_kernels.at(schema.name()).callBoxed(op, keys, stack);
  }
  work->transfer = stack->back().toCustomClass<c10d::Work>();
  if (!is_message) work->finish_transfer();  // a send may need the receive that is posted after it
  if (name == "barrier") host_waits(work->end, "a barrier");

  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
  if (schema.returns().size() == 2) {
    c10::IValue& tensors = torch::jit::peek(stack, 0, 2);
    tensors = map_tensors(tensors, [&](const at::Tensor& tensor) { return work->views.to_device(tensor); });
  }
}

inline void register_collectives() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore;
  c10::WarningUtils::WarningHandlerGuard overriding_on_purpose(&ignore);

  auto& library = *new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "c10d" || !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (op->schema().returns().empty() || !op->schema().argumentIndexWithName("process_group")) continue;
    backend_kernels.emplace(name.name, op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace simulated
