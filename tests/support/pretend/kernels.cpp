// Every CUDA kernel of the pretend GPUs: check the devices as torch does, then run the CPU's kernel
// on the same memory.

#include "driver.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <set>

namespace pretend {
namespace {

using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Storage;
using Names = std::set<std::string>;

const Names kAcceptHostTensors = {"index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"};
const Names kWaitForDevice = {"_local_scalar_dense", "equal", "nonzero", "masked_select",
                              "bincount", "_unique2", "unique_dim", "unique_consecutive"};
const Names kLaunchNothing = {"empty", "empty_strided", "resize_", "set_", "_local_scalar_dense"};
// On CUDA these check their operands' values on the device, with an assertion.
const std::string kAssertOnDevice[] = {
    "index", "_index_put", "gather", "scatter", "take", "put", "masked_scatter", "embedding",
    "_embedding_bag", "nll_loss", "multi_margin_loss", "binary_cross_entropy", "multinomial", "_assert_async"};

std::array<c10::GeneratorImpl*, kMostDevices> generators;

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, map_tensors(list.get(at), change));
  return list;
}

void point(const Tensor& tensor, Storage storage, const Tensor& form) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_and_strides(form.sizes(), form.strides(), form.storage_offset());
}

// The two views of the memory that one call works on.
class Views {
 public:
  Device device = at::kCUDA;

  // The tensor as one on the CPU, or as one on the call's device.
  Tensor of(const Tensor& tensor, bool on_gpu) {
    if (tensor.is_cuda() == on_gpu) return tensor;
    if (tensor.is_sparse()) {
      auto key = on_gpu ? c10::DispatchKey::SparseCUDA : c10::DispatchKey::SparseCPU;
      c10::DeviceGuard guard(device);
      auto view = at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), tensor.dtype());
      refresh(view, tensor);
      return view;
    }
    auto storage = on_gpu ? gpu_side(tensor.storage()) : host_side(tensor.storage());
    auto key = on_gpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    auto view = at::detail::make_tensor<c10::TensorImpl>(Storage(storage), c10::DispatchKeySet(key), tensor.dtype());
    point(view, storage, tensor);
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }

  // Gives a tensor the shape and the memory that its other view has now.
  void refresh(const Tensor& tensor, const Tensor& other) {
    if (!tensor.is_sparse()) return point(tensor, gpu_side(other.storage()), other);
    auto* to = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto* from = static_cast<at::SparseTensorImpl*>(other.unsafeGetTensorImpl());
    to->raw_resize_(from->sparse_dim(), from->dense_dim(), from->sizes());
    to->set_indices_and_values_unsafe(of(from->indices(), tensor.is_cuda()), of(from->values(), tensor.is_cuda()));
    to->set_coalesced(from->coalesced());
  }

 private:
  Storage host_side(const Storage& gpu) {
    for (auto& [known, host] : pairs_) {
      if (known.is_alias_of(gpu)) return host;
    }
    c10::DataPtr borrowed(gpu.mutable_data(), at::kCPU);
    Storage host({}, gpu.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    return pairs_.emplace_back(gpu, host).second;
  }

  Storage gpu_side(const Storage& host) {
    auto* allocator = c10::GetAllocator(at::kCUDA);
    c10::DeviceGuard guard(device);
    auto pair = std::ranges::find_if(pairs_, [&](auto& p) { return p.second.is_alias_of(host); });
    Storage gpu = pair == pairs_.end() ? Storage({}, 0, allocator, true) : pair->first;
    if (gpu.data() != host.data() && host.nbytes()) {  // The kernel has made or resized it.
      gpu.set_data_ptr(allocator->clone(host.data(), host.nbytes()));
      gpu.set_nbytes(host.nbytes());
    }
    return gpu;
  }

  std::vector<std::pair<Storage, Storage>> pairs_;
};

Device common_device(const std::string& name, c10::ArrayRef<IValue> arguments) {
  std::optional<Device> found;
  auto note = [&](Device device) {
    TORCH_CHECK(name == "copy_" || found.value_or(device) == device,
                "Expected all tensors to be on the same device, but ", name, " found ", *found,
                " and ", device);
    if (!found || !found->is_cuda()) found = device;
  };
  for (const auto& argument : arguments) {
    if (argument.isDevice()) return use(argument.toDevice());
  }
  for (const auto& argument : arguments) {
    map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda() || (tensor.dim() && !kAcceptHostTensors.contains(name))) note(tensor.device());
      return tensor;
    });
  }
  return use(*found);
}

// A copy to or from the host only goes on in the background if it is asked to, and is pinned.
bool waits(const std::string& name, c10::ArrayRef<IValue> arguments) {
  if (name != "copy_") return kWaitForDevice.contains(name);
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  const Tensor& host = to.is_cpu() ? to : from;
  return host.is_cpu() && host.numel() && !(arguments[2].toBool() && is_pinned(host.storage().data()));
}

// CPU kernels draw from the CPU's generator, so it trades states with the GPU's for a call.
struct OwnGenerator {
  explicit OwnGenerator(Device device) : own(generators[device.index()]) { trade(); }
  ~OwnGenerator() { trade(); }
  void trade() {
    auto* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    auto state = host->get_state();
    host->set_state(*own->get_state());
    own->set_state(*state);
  }
  c10::GeneratorImpl* own;
};

// A kernel that fails only for the values that it was given does so on the device, later. Harmless
// values give its results their shapes meanwhile.
void call(const c10::OperatorHandle& op, const std::string& name, Device device, torch::jit::Stack& stack) {
  if (std::ranges::none_of(kAssertOnDevice, [&](auto& start) { return name.starts_with(start); })) {
    return op.callBoxed(stack);
  }
  const auto given = stack;
  try {
    op.callBoxed(stack);
  } catch (const c10::Error&) {
    auto error = std::current_exception();
    stack.clear();
    for (size_t at = 0; at < given.size(); ++at) {
      stack.push_back(op.schema().arguments()[at].alias_info() ? given[at] : map_tensors(given[at], [&](const Tensor& tensor) {
        return at::full_like(tensor, tensor.is_floating_point() || name == "_assert_async" ? 1 : 0);
      }));
    }
    try {
      op.callBoxed(stack);
    } catch (const c10::Error&) {
      std::rethrow_exception(error);
    }
    fail_later(device.index());
  }
}

std::vector<Storage> storages(c10::ArrayRef<IValue> values) {
  std::vector<Storage> found;
  for (const auto& value : values) {
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.has_storage()) found.push_back(tensor.storage());
      return tensor;
    });
  }
  return found;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(std::strlen("aten::"));
  const auto given = torch::jit::pop(*stack, schema.arguments().size());
  Views views;
  views.device = common_device(name, given);
  const auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_kernel = !kLaunchNothing.contains(name) && (!returned || returned->isWrite());
  if (is_kernel) launch(views.device.index());
  if (waits(name, given)) wait_for_device(views.device.index());

  c10::impl::ExcludeDispatchKeyGuard kernels_only(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset.add(c10::DispatchKey::Tracer));
  std::vector<std::pair<Tensor, Tensor>> written;
  torch::jit::Stack host;
  for (size_t at = 0; at < given.size(); ++at) {
    const auto* alias = schema.arguments()[at].alias_info();
    host.push_back(given[at].isDevice() ? Device(at::kCPU) : map_tensors(given[at], [&](const Tensor& tensor) {
      Tensor view = views.of(tensor, false);
      if (alias && alias->isWrite()) written.emplace_back(tensor, view);
      return view;
    }));
  }
  {
    std::optional<OwnGenerator> generator;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) generator.emplace(views.device);
    call(op, name, views.device, host);
  }
  for (auto& [tensor, view] : written) {
    if (tensor.is_cuda()) views.refresh(tensor, view);
  }
  // A view is an inference tensor only if its base is.
  std::optional<c10::InferenceMode> like_base;
  if (returned && given[0].isTensor()) {
    like_base.emplace(given[0].toTensor().is_inference());
  }
  for (const auto& result : host) {
    stack->push_back(map_tensors(result, [&](const Tensor& view) {
      auto pair = std::ranges::find_if(written, [&](auto& p) { return p.second.is_same(view); });
      if (pair != written.end()) return pair->first;
      if (name.starts_with("empty") && !view.is_sparse()) std::memset(view.storage().mutable_data(), 0xff, view.storage().nbytes());
      return views.of(view, true);
    }));
  }
  if (is_kernel) {
    auto results = storages(torch::jit::last(*stack, host.size()));
    for (auto& [tensor, _] : written) std::ranges::copy(storages({tensor}), std::back_inserter(results));
    bool overwrites = name == "copy_" && !results.empty() && given[0].toTensor().nbytes() == results[0].nbytes();
    inherit_doubt(storages(c10::ArrayRef(given).slice(overwrites)), results);
  }
}

Tensor& set_storage(Tensor& self, Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  impl->set_storage_offset(offset);
  return self;
}

Tensor& set_whole_storage(Tensor& self, Storage storage) {
  return set_storage(self, storage, 0, int64_t(storage.nbytes() / self.itemsize()), {});
}

auto on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(on_host()); }
TORCH_LIBRARY_IMPL(_, SparseCUDA, m) { m.fallback(on_host()); }
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
  m.impl("set_.source_Storage", set_whole_storage);
  m.impl("set_.source_Storage_storage_offset", set_storage);
}

}  // namespace
}  // namespace pretend

extern "C" {
void set_generator(int index, c10::GeneratorImpl* generator) { pretend::generators[index] = generator; }

// For an operator whose kernel for all devices would get in before the fallback.
void claim_operator(const char* name, const char* key) {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::parseDispatchKey(key), __FILE__, __LINE__);
  library->impl(name, pretend::on_host());
}
}
