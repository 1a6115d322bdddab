// The parts of a CUDA device that torch accepts only from C++: a guard, hooks, an allocator and a
// generator. Device memory is host memory, and a stream is a number. All else is in Python.
//
// This includes neither CUDA's headers nor Python's, so that a C++ compiler is all it needs.
#include <sys/mman.h>

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

struct _object;
_object* THPVariable_Wrap(const at::TensorBase&);
_object* THPGenerator_Wrap(const at::Generator&);

using namespace c10;

namespace {

constexpr int kMostGpus = 128;
constexpr size_t kSmallestMapping = 1 << 16;
constexpr size_t kAlignment = 64;

DeviceIndex gpus = 0;
size_t capacity = 0;
thread_local DeviceIndex current_gpu = 0;
thread_local StreamId current_streams[kMostGpus] = {};
std::atomic<int64_t> last_stream{0}, last_event{0};
// Is told of events, and of the host's waits. The numbers are those of Signal in native.py.
enum Signal { kRecord, kAwait, kHostAwaitsEvent, kHostAwaitsStream, kHostAwaitsAll };
void (*listener)(int signal, int64_t event, StreamId stream) = nullptr;

DeviceIndex checked(DeviceIndex index) {
  TORCH_CHECK(index < gpus, "CUDA error: invalid device ordinal ", +index, "; this rank sees ",
              +gpus, gpus == 1 ? " GPU" : " GPUs");
  return index < 0 ? current_gpu : index;
}

struct Guard final : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, checked(device.index())), id);
  }
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpus; }
  Device getDevice() const override { return Device(kCUDA, current_gpu); }
  void setDevice(Device device) const override { current_gpu = checked(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = device.index(); }
  Device exchangeDevice(Device device) const override {
    return Device(kCUDA, std::exchange(current_gpu, checked(device.index())));
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[checked(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++last_stream); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void* getStreamNativeHandle(const Stream on) const override {
    return reinterpret_cast<void*>(on.id());
  }
  void record(void** event, const Stream& on, DeviceIndex, EventFlag) const override {
    int64_t number = ++last_event;
    *event = reinterpret_cast<void*>(number);
    if (listener) listener(kRecord, number, on.id());
  }
  void block(void* event, const Stream& on) const override {
    if (listener && event) listener(kAwait, reinterpret_cast<int64_t>(event), on.id());
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (listener && event) listener(kHostAwaitsEvent, reinterpret_cast<int64_t>(event), 0);
  }
  void synchronizeStream(const Stream& on) const override {
    if (listener) listener(kHostAwaitsStream, 0, on.id());
  }
  void synchronizeDevice(DeviceIndex) const override {
    if (listener) listener(kHostAwaitsAll, 0, 0);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1.0; }
};

// A seed and an offset, with the state of torch's Philox generator. DTensor edits that state.
struct Philox final : GeneratorImpl {
  struct State {
    uint64_t seed = default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state;

  explicit Philox(DeviceIndex index, std::shared_ptr<State> given = std::make_shared<State>())
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)), state(given) {}
  uint64_t current_seed() const override { return state->seed; }
  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  uint64_t get_offset() const override { return state->offset; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == 8 || bytes.numel() == 16, "RNG state is wrong size");
    state->offset = 0;
    std::memcpy(state.get(), bytes.data(), bytes.numel());
  }
  Philox* clone_impl() const override {
    return new Philox(device_.index(), std::make_shared<State>(*state));
  }
  // These two share the state, and do not copy it.
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return make_intrusive<Philox>(device_.index(), state);
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<Philox*>(other.get())->state;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto* all = new at::Generator[kMostGpus];
  if (!all[index].defined()) all[index] = at::make_generator<Philox>(index);
  return all[index];
}

std::atomic<int64_t> in_use[kMostGpus], peak[kMostGpus];

// What a storage's pointer owns: memory of its own, or a share in another storage.
struct Block {
  Device device;
  size_t bytes;
  Storage shared;
  void* start = nullptr;

  DataPtr pointer(void* data) {
    if (int gpu = device.index(); device.is_cuda())
      peak[gpu] = std::max<int64_t>(peak[gpu], in_use[gpu] += bytes);
    return {data, this, [](void* block) { delete static_cast<Block*>(block); }, device};
  }
  ~Block() {
    if (device.is_cuda()) in_use[device.index()] -= bytes;
    if (start && bytes >= kSmallestMapping) munmap(start, bytes);
    else std::free(start);
  }
};

// Returns zeros, which take no memory until they are touched.
DataPtr allocate_lazily(Device device, size_t bytes) {
  if (!bytes) return {nullptr, device};
  void* start = nullptr;
  if (bytes >= kSmallestMapping) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  } else if (!posix_memalign(&start, kAlignment, bytes)) {
    std::memset(start, 0, bytes);
  }
  TORCH_CHECK(start && start != MAP_FAILED, "cannot reserve addresses for ", bytes, " bytes");
  return (new Block{device, bytes, {}, start})->pointer(start);
}

struct GpuAllocator final : DeviceAllocator {
  DataPtr allocate(size_t bytes) override {
    return allocate_lazily(Device(kCUDA, current_gpu), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex gpu) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = in_use[checked(gpu)];
    stats.allocated_bytes[0].peak = peak[checked(gpu)];
    stats.reserved_bytes = stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex gpu) override { peak[checked(gpu)] = +in_use[checked(gpu)]; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex gpu) override {
    return {capacity - std::min<size_t>(capacity, in_use[checked(gpu)]), capacity};
  }
};

struct PinnedAllocator final : Allocator {
  static inline std::mutex lock;
  static inline auto& pinned = *new std::unordered_map<const void*, DataPtr>;

  DataPtr allocate(size_t bytes) override {
    DataPtr memory = allocate_lazily(kCPU, std::max<size_t>(bytes, 1));
    void* start = memory.get();
    std::lock_guard held(lock);
    pinned.emplace(start, std::move(memory));
    auto release = [](void* start) { std::lock_guard held(lock); pinned.erase(start); };
    return {start, start, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

auto* gpu_allocator = new GpuAllocator;
auto* pinned_allocator = new PinnedAllocator;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  std::string showConfig() const override { return "  - CUDA is simulated by meshtrace\n"; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpus; }
  int getNumGPUs() const override { return gpus; }
  DeviceIndex current_device() const override { return current_gpu; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  Device getDeviceFromPtr(void*) const override { return Device(kCUDA, current_gpu); }
  void deviceSynchronize(DeviceIndex) const override {}
  Allocator* getCUDADeviceAllocator() const override { return gpu_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  bool isPinnedPtr(const void* start) const override {
    std::lock_guard held(PinnedAllocator::lock);
    return PinnedAllocator::pinned.count(start);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(checked(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Philox>(index);
  }
};

// DDP would time its buckets with CUDA's own events.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

template <typename T>
using Maybe = std::optional<T>;

at::Tensor empty(IntArrayRef size, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device,
                 Maybe<bool> pinned, Maybe<MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on(device.value_or(kCUDA));
  return at::detail::empty_generic(size, gpu_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, Maybe<ScalarType> dtype,
                         Maybe<Layout>, Maybe<Device> device, Maybe<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on(device.value_or(kCUDA));
  return at::detail::empty_strided_generic(size, stride, gpu_allocator,
                                           DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

template <DispatchKey key>
void run_cpu_kernel(const OperatorHandle& op, Stack* stack) {
  const IValue& first = *(stack->end() - op.schema().arguments().size());
  OptionalDeviceGuard on;
  if (first.isTensor() && first.toTensor().is_cuda()) on.reset_device(first.toTensor().device());
  op.callBoxedForDispatchKey(key, *stack);
}

// Attention asks a stub for its kernel, and the stub's own answer needs a driver. This asks the op.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Maybe<at::Tensor>& mask, double dropout, bool is_causal,
                         Maybe<double> scale, bool has_groups) {
  return at::_ops::_fused_sdp_choice::redispatch(DispatchKeySet(DispatchKey::CUDA), query, key,
                                                 value, mask, dropout, is_causal, scale, has_groups);
}

torch::Library& aten() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  return *library;
}

}  // namespace

extern "C" {

void install() {
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
  // torch has made its hooks by now, and cannot be given others. They hold no data.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  SetAllocator(kCUDA, gpu_allocator, 1);
  c10d::TimerRegistry()->Register(
      kCUDA, [](Device) { return std::make_unique<Timer>(); }, REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  aten().impl("empty.memory_format", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty)));
  aten().impl("empty_strided", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty_strided)));
}

void set_gpus(int count, size_t bytes) { gpus = std::min(count, kMostGpus - 1), capacity = bytes; }

void set_listener(decltype(listener) function) { listener = function; }

_object* generator_of(int gpu) { return THPGenerator_Wrap(default_generator(gpu)); }

// For an op that only lays tensors out, and so works on any device.
void share_cpu_kernel(const char* name, bool is_sparse) {
  using Kernel = torch::CppFunction;
  if (is_sparse) {
    auto kernel = Kernel::makeFromBoxedFunction<run_cpu_kernel<DispatchKey::SparseCPU>>();
    aten().impl(name, torch::dispatch(DispatchKey::SparseCUDA, std::move(kernel)));
  } else {
    auto kernel = Kernel::makeFromBoxedFunction<run_cpu_kernel<DispatchKey::CPU>>();
    aten().impl(name, torch::dispatch(DispatchKey::CUDA, std::move(kernel)));
  }
}

// Returns a tensor that shares this one's memory, on a GPU or, for -1, on the CPU.
_object* relabel(TensorImpl* tensor, int gpu) {
  Device device = gpu < 0 ? Device(kCPU) : Device(kCUDA, gpu);
  const Storage& old = tensor->unsafe_storage();
  void* data = old.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  Storage storage(Storage::use_byte_size_t(), old.nbytes(),
                  (new Block{device, old.nbytes(), old})->pointer(data),
                  GetAllocator(device.type()), true);
  DispatchKeySet keys(gpu < 0 ? DispatchKey::CPU : DispatchKey::CUDA);
  // Autograd's zeros have no memory, and only this key keeps kernels away from them.
  if (tensor->_is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  auto result = at::detail::make_tensor_base<TensorImpl>(std::move(storage), keys, tensor->dtype());
  TensorImpl* made = result.unsafeGetTensorImpl();
  made->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  made->_set_conj(tensor->is_conj());
  made->_set_neg(tensor->is_neg());
  return THPVariable_Wrap(result);
}

}  // extern "C"
