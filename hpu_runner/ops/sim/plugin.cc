// A Paddle CustomDevice plugin over host memory. It counts what Paddle asks of a device, and
// hands each kernel call to Python. It links to nothing of Paddle's, so it builds in a second.

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "paddle/phi/backends/device_ext.h"

#if !defined(__linux__) || !(defined(__x86_64__) || defined(__aarch64__))
#error "The simulated card needs Linux on x86-64 or AArch64."
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// All that is needed of Python's C API, so that its headers are not.
struct PyObject;
extern "C" {
extern PyObject *PyExc_KeyboardInterrupt, *PyExc_OSError;
void PyErr_SetObject(PyObject* type, PyObject* value);
void PyErr_SetString(PyObject* type, const char* message);
}

// plugin.py mirrors these three.
struct Tally {
  int64_t launches, host_syncs, h2d_copies, d2h_copies, cpu_fallbacks;
  int64_t waited;            // nothing was launched since the last wait
  int64_t upload_in_flight;  // the staging buffer is still being read
};

constexpr size_t kWords = 20;

struct Call {
  uint64_t words[kWords];  // a kernel's pointers and integers, in order
  double reals[4];         // and its floating-point registers
  int64_t done;            // set by Python
};

struct Shared {
  Tally* tally;
  uint64_t memory_total, memory_used;
  void (*on_load)();
  void (*on_fallback)(const char* kernel);
  void (*on_kernel)(int slot, Call* call);
  PyObject *error_type, *error;  // what a call that is not done has raised
  PyObject* device_error;        // the class of a refusal
};

static Tally unobserved;
extern "C" {
__attribute__((visibility("default"))) Shared sim_shared = {&unobserved};
}

namespace {

struct PythonError : std::runtime_error {
  PythonError(const char* message, PyObject* type, PyObject* value = nullptr)
      : std::runtime_error(message), type(type), value(value) {}
  PyObject *type, *value;
};

void Launch() {
  ++sim_shared.tally->launches;
  sim_shared.tally->waited = 0;
}

C_Status Wait() {
  Tally& tally = *sim_shared.tally;
  tally.host_syncs += !tally.waited;
  tally.waited = 1;
  tally.upload_in_flight = 0;
  return C_SUCCESS;
}

C_Status Upload(void* to, const void* from, size_t size, bool blocking) {
  Tally& tally = *sim_shared.tally;
  if (tally.upload_in_flight) {
    tally.upload_in_flight = 0;  // say it once, and leave the card usable
    throw PythonError(
        "the simulated card refuses an upload while a non-blocking one is in flight: "
        "both go through one staging buffer",
        sim_shared.device_error);
  }
  ++tally.h2d_copies;
  std::memcpy(to, from, size);
  tally.upload_in_flight = 1;
  return blocking ? Wait() : C_SUCCESS;
}

// The vendor's runtime waits for every download, whatever the caller asked for.
C_Status Download(void* to, const void* from, size_t size) {
  ++sim_shared.tally->d2h_copies;
  std::memcpy(to, from, size);
  return Wait();
}

C_Status CopyOnCard(void* to, const void* from, size_t size, bool blocking) {
  Launch();
  std::memmove(to, from, size);
  return blocking ? Wait() : C_SUCCESS;
}

constexpr size_t kAlignment = 128;

C_Status AllocateOnHost(C_Device, void** pointer, size_t size) {
  return posix_memalign(pointer, kAlignment, size) ? C_FAILED : C_SUCCESS;
}

C_Status Allocate(C_Device device, void** pointer, size_t size) {
  if (sim_shared.memory_used + size > sim_shared.memory_total) return C_FAILED;
  if (AllocateOnHost(device, pointer, size) != C_SUCCESS) return C_FAILED;
  // All ones are NaN as a float and -1 as an index, so a read of fresh memory shows.
  std::memset(*pointer, 0xFF, size);
  sim_shared.memory_used += size;
  return C_SUCCESS;
}

// Paddle calls a kernel through a bare pointer, with that kernel's own C++ arguments. Both ABIs
// above put pointers and integers in one run of 8-byte words and floats in registers of their
// own, so this one signature receives them all. Python knows how many are real.
template <size_t>
using Word = uint64_t;

template <int slot, size_t... i>
void Kernel(Word<i>... words, double r0, double r1, double r2, double r3) {
  Call call = {{words...}, {r0, r1, r2, r3}, 0};
  sim_shared.error_type = PyExc_KeyboardInterrupt;  // all that can escape the callback's handler
  sim_shared.error = nullptr;
  sim_shared.on_kernel(slot, &call);
  if (!call.done) {
    throw PythonError("a simulated kernel failed", sim_shared.error_type, sim_shared.error);
  }
}

template <int slot, size_t... i>
void* KernelAddress(std::index_sequence<i...>) {
  void (*kernel)(Word<i>..., double, double, double, double) = Kernel<slot, i...>;
  return reinterpret_cast<void*>(kernel);
}

template <int... slots>
void* KernelAt(size_t slot, std::integer_sequence<int, slots...>) {
  void* const all[] = {KernelAddress<slots>(std::make_index_sequence<kWords>())...};
  return slot < sizeof...(slots) ? all[slot] : nullptr;
}

}  // namespace

EXPORT void* sim_kernel(size_t slot) {
  return KernelAt(slot, std::make_integer_sequence<int, 128>());
}

// A kernel calls Paddle through this. Paddle throws, as when the card is full, and an exception
// that unwinds through the interpreter leaves the GIL locked for good.
using FiveWords = uint64_t(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

EXPORT uint64_t sim_guarded(FiveWords* function, uint64_t a, uint64_t b, uint64_t c, uint64_t d,
                            uint64_t e) {
  try {
    return function(a, b, c, d, e);
  } catch (const std::exception& error) {
    return PyErr_SetString(PyExc_OSError, error.what()), 0;
  }
}

// This library is loaded before Paddle, so it can stand in front of two of Paddle's functions.
template <typename Function>
static Function* PaddlesOwn(const char* library, const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol));
}

// Paddle tells a plugin nothing of an op that it sends to the CPU. But every op picks its kernel
// in phi::KernelFactory::SelectKernelOrThrowError.
#define SELECT_KERNEL                                                                           \
  "_ZNK3phi13KernelFactory24SelectKernelOrThrowErrorERKNSt7__cxx1112basic_stringIcSt11char_tra" \
  "itsIcESaIcEEERKNS_9KernelKeyEb"

struct Selection {
  const void* kernel;
  bool falls_back, is_view;
};

EXPORT Selection Select(const void*, const std::string&, const void*, bool) asm(SELECT_KERNEL);

Selection Select(const void* factory, const std::string& name, const void* key, bool views) {
  static const auto paddles = PaddlesOwn<decltype(Select)>("libphi_core.so", SELECT_KERNEL);
  const Selection selection = paddles(factory, name, key, views);
  if (selection.falls_back) {
    ++sim_shared.tally->cpu_fallbacks;
    if (sim_shared.on_fallback) sim_shared.on_fallback(name.c_str());
  }
  return selection;
}

// paddle::pybind::ThrowExceptionToPython aborts on an exception that is not one of Paddle's.
#define RAISE_IN_PYTHON \
  "_ZN6paddle6pybind22ThrowExceptionToPythonENSt15__exception_ptr13exception_ptrE"

EXPORT void Raise(std::exception_ptr) asm(RAISE_IN_PYTHON);

void Raise(std::exception_ptr exception) {
  static const auto paddles = PaddlesOwn<decltype(Raise)>("libpaddle.so", RAISE_IN_PYTHON);
  try {
    std::rethrow_exception(exception);
  } catch (const PythonError& error) {
    if (error.value) return PyErr_SetObject(error.type, error.value);
    return PyErr_SetString(error.type, error.what());
  } catch (...) {
  }
  paddles(exception);
}

EXPORT void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("sim_hpu");
  params->sub_device_type = const_cast<char*>("gaudi2");
  C_DeviceInterface& card = *params->interface;
  const auto nothing = [](auto...) { return C_SUCCESS; };
  const auto wait = [](auto...) { return Wait(); };

  card.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  card.get_device_list = [](size_t* ids) { return *ids = 0, C_SUCCESS; };
  card.get_device = [](C_Device device) { return device->id = 0, C_SUCCESS; };
  card.set_device = nothing;

  card.create_stream = [](C_Device, C_Stream* stream) {
    return *stream = reinterpret_cast<C_Stream>(&sim_shared), C_SUCCESS;
  };
  card.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(&sim_shared), C_SUCCESS;
  };
  card.destroy_stream = nothing;
  card.destroy_event = nothing;
  card.record_event = nothing;
  card.stream_wait_event = nothing;
  card.synchronize_device = wait;
  card.synchronize_stream = wait;
  card.synchronize_event = wait;

  card.memory_copy_h2d = [](C_Device, auto... copy) { return Upload(copy..., true); };
  card.memory_copy_d2h = [](C_Device, auto... copy) { return Download(copy...); };
  card.memory_copy_d2d = [](C_Device, auto... copy) { return CopyOnCard(copy..., true); };
  card.async_memory_copy_h2d = [](C_Device, C_Stream, auto... copy) {
    return Upload(copy..., false);
  };
  card.async_memory_copy_d2h = [](C_Device, C_Stream, auto... copy) { return Download(copy...); };
  card.async_memory_copy_d2d = [](C_Device, C_Stream, auto... copy) {
    return CopyOnCard(copy..., false);
  };

  card.device_memory_allocate = Allocate;
  card.device_memory_deallocate = [](C_Device, void* pointer, size_t size) {
    sim_shared.memory_used -= size;
    return std::free(pointer), C_SUCCESS;
  };
  card.host_memory_allocate = AllocateOnHost;
  card.host_memory_deallocate = [](C_Device, void* pointer, size_t) {
    return std::free(pointer), C_SUCCESS;
  };
  card.device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  card.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = sim_shared.memory_total;
    *free = *total > sim_shared.memory_used ? *total - sim_shared.memory_used : 0;
    return C_SUCCESS;
  };

  if (sim_shared.on_load) sim_shared.on_load();
}
