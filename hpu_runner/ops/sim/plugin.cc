// A Paddle CustomDevice plugin over host memory. It counts and logs what Paddle asks of a device,
// and hands each kernel call and collective to Python. It links to nothing of Paddle's.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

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

// plugin.py mirrors these five.
struct Tally {
  int64_t launches, host_syncs, h2d_copies, d2h_copies, cpu_fallbacks;
  int64_t waited;            // nothing was launched since the last wait
  int64_t upload_in_flight;  // the number of the upload that may still read the staging buffer
  int64_t dry;               // no memory is touched
  int64_t serial;            // tells this card from the process's others
  uint64_t memory_total, workspace;
};

enum Logged : int64_t {
  kReplay, kUpload, kDownload, kCopyOnCard, kRecord, kFollow, kWait, kWaitForAll
};

struct Entry {
  Logged what;
  int64_t stream, value;
};

constexpr size_t kWords = 20;

struct Call {
  uint64_t words[kWords];  // a kernel's pointers and integers, in order
  double reals[4];         // and its floating-point registers
  int64_t done;            // set by Python
  int64_t replay;          // and, on a dry card, its number for this launch
};

struct Shared {
  Tally* tally;
  uint64_t memory_used;
  uint64_t modules;  // a bit for each module id that is present
  Entry* log;        // what Python has yet to put on the timeline
  uint64_t logged;
  const char* arguments[128];  // for each kernel, a letter for each argument: see Signature
  void (*on_load)();
  void (*on_fallback)(const char* kernel);
  void (*on_kernel)(int slot, Call* call);
  void (*on_collective)(int kind, Call* call);
  PyObject *error_type, *error;  // what a call that is not done has raised
  const char* message;           // its text, for a caller that raises a RuntimeError instead
  PyObject* device_error;        // the class of a refusal
};

static Tally unobserved;
extern "C" {
__attribute__((visibility("default"))) Shared sim_shared = {&unobserved};
}

// This library is loaded before Paddle, so it finds Paddle's functions when it first needs them.
template <typename Function>
static Function* PaddlesOwn(const char* library, const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol));
}

// A function of Paddle's C interface. Its arguments are all words, and the last is a null status.
#define PD(Result, name, ...)                                                         \
  [](auto... words) {                                                                 \
    using Function = Result(decltype(uint64_t(words))..., void*);                     \
    static const auto function = PaddlesOwn<Function>("libphi_core.so", "PD_" #name); \
    return function(uint64_t(words)..., nullptr);                                     \
  }(__VA_ARGS__)

// That interface has no FP8, so these two use Paddle's C++, and its numbers for dtypes.
static int DtypeOf(uint64_t tensor) {
  static const auto type =
      PaddlesOwn<int(uint64_t)>("libphi_core.so", "_ZNK3phi11DenseTensor4typeEv");
  return type(tensor);
}

EXPORT void* sim_allocate(uint64_t context, uint64_t tensor, int dtype) {
  static const auto allocate = PaddlesOwn<void*(uint64_t, uint64_t, int, size_t, bool, bool)>(
      "libphi_core.so", "_ZNK3phi13DeviceContext5AllocEPNS_10TensorBaseENS_8DataTypeEmbb");
  return allocate(context, tensor, dtype, 0, false, false);
}

namespace {

struct PythonError : std::runtime_error {
  PythonError(const char* message, PyObject* type, PyObject* value = nullptr)
      : std::runtime_error(message), type(type), value(value) {}
  PyObject *type, *value;
};

void CallPython(void (*callback)(int, Call*), int which, Call& call) {
  sim_shared.error_type = PyExc_KeyboardInterrupt;  // all that can escape the callback's handler
  sim_shared.error = nullptr;
  sim_shared.message = "interrupted";
  callback(which, &call);
  if (!call.done) throw PythonError(sim_shared.message, sim_shared.error_type, sim_shared.error);
}

// Streams and events. Work is done at once; the log lets Python say when a card would do it.

struct Marker {
  int64_t upload = 0;  // the number of the last upload that comes before this stream or event
};

Marker own_stream;  // the vendor's runtime has streams of its own for blocking copies
int64_t uploads = 0;

Marker* Of(void* handle) { return handle ? static_cast<Marker*>(handle) : &own_stream; }

void Log(Logged what, void* stream, int64_t value = 0) {
  static auto& log = *new std::vector<Entry>;  // Paddle still waits while the process ends
  log.resize(sim_shared.logged++);
  log.push_back({what, reinterpret_cast<int64_t>(Of(stream)), value});
  sim_shared.log = log.data();
}

void Launch() {
  ++sim_shared.tally->launches;
  sim_shared.tally->waited = 0;
}

C_Status Waited(int64_t upload) {
  Tally& tally = *sim_shared.tally;
  tally.host_syncs += !tally.waited;
  tally.waited = 1;
  if (upload >= tally.upload_in_flight) tally.upload_in_flight = 0;
  return C_SUCCESS;
}

C_Status Wait(void* marker) { return Log(kWait, marker), Waited(Of(marker)->upload); }

// Copies. One without a stream blocks.

void CheckStaging(int64_t follows_upload, const char* refusal) {
  if (sim_shared.tally->upload_in_flight <= follows_upload) return;
  sim_shared.tally->upload_in_flight = 0;  // say it once, and leave the card usable
  throw PythonError(refusal, sim_shared.device_error);
}

C_Status Upload(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  CheckStaging(0,
               "the simulated card refuses an upload while a non-blocking one is in flight: "
               "both go through one staging buffer");
  Tally& tally = *sim_shared.tally;
  ++tally.h2d_copies;
  if (!tally.dry) std::memcpy(to, from, size);
  tally.upload_in_flight = Of(stream)->upload = ++uploads;
  Log(kUpload, stream, size);
  return stream ? C_SUCCESS : Wait(stream);
}

// The vendor's runtime waits for every download, whatever the caller asked for.
C_Status Download(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  CheckStaging(Of(stream)->upload,
               "the simulated card refuses a download that does not wait for the upload in "
               "flight on another stream: both go through one staging buffer");
  ++sim_shared.tally->d2h_copies;
  if (sim_shared.tally->dry) {
    // Each word is 1, which as a float is all but zero and still has a logarithm.
    for (size_t i = 0; i < size; ++i) static_cast<char*>(to)[i] = i % 4 == 0;
  } else {
    std::memcpy(to, from, size);
  }
  Log(kDownload, stream, size);
  return Waited(Of(stream)->upload);
}

C_Status CopyOnCard(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  Launch();
  if (!sim_shared.tally->dry) std::memmove(to, from, size);
  Log(kCopyOnCard, stream, size);
  return stream ? C_SUCCESS : Wait(stream);
}

// Memory.

constexpr size_t kAlignment = 128;

size_t FreeMemory() {
  const uint64_t used = sim_shared.memory_used + sim_shared.tally->workspace;
  return std::max(sim_shared.tally->memory_total, used) - used;
}

C_Status Allocate(C_Device, void** pointer, size_t size) {
  if (size > FreeMemory()) return C_FAILED;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return C_FAILED;
  // All ones are NaN as a float and -1 as an index, so a read of fresh memory shows.
  if (!sim_shared.tally->dry) std::memset(*pointer, 0xFF, size);
  sim_shared.memory_used += size;
  return C_SUCCESS;
}

// Kernels.

uint64_t context = 0;  // Paddle's for the card, which knows the current stream

void* CurrentStream() { return context ? PD(void*, DeviceContextGetStream, context) : nullptr; }

std::vector<int64_t> Shape(uint64_t tensor) {
  std::vector<int64_t> shape(PD(int64_t, TensorGetNumDims, tensor));
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = PD(int64_t, TensorGetDim, tensor, i);
  return shape;
}

bool HasData(uint64_t tensor) { return tensor && PD(bool, TensorIsInitialized, tensor); }

// All of a call but the contents of its tensors. Two calls with one signature are one launch.
struct Signature {
  std::string bytes;
  std::vector<uint64_t> outputs;
  std::vector<void*> addresses;

  Signature(int slot, const Call& call) {
    Add(sim_shared.tally->serial), Add(slot);
    const uint64_t* word = call.words + 1;
    const double* real = call.reals;
    for (const char* kind = sim_shared.arguments[slot]; *kind; word += *kind++ != 'f') {
      struct List { size_t size; int64_t* data; } list;
      switch (*kind) {
        case 't': AddTensor(*word); break;
        case 'o': AddTensor(PD(uint64_t, OptionalTensorGetPointer, *word)); break;
        case 'l': for (auto each : Vector<uint64_t>(*word)) AddTensor(each); break;
        case 'v':
          AddTensor(*word), Add(PD(size_t, TensorGetOffset, *word));
          for (size_t i = Shape(*word).size(); i--;) Add(PD(int64_t, TensorGetStride, *word, i));
          break;
        case 'b': Add(uint8_t(*word)); break;
        case 'i': Add(int32_t(*word)); break;
        case 'f': bytes.append(reinterpret_cast<const char*>(real++), sizeof(float)); break;
        case 's': Add(PD(double, ScalarGetFloat64Data, *word)); break;
        case 'a':
          list = PD(List, IntArrayGetDataPointer, *word);
          for (size_t i = 0; i < list.size; ++i) Add(list.data[i]);
          break;
        case 'w': for (auto each : Vector<int32_t>(*word)) Add(each); break;
        case 'r': outputs.push_back(*word), AddAddress(*word); break;
      }
      Add(bytes.size());
    }
  }

  template <typename T>
  static const std::vector<T>& Vector(uint64_t word) {
    return *reinterpret_cast<const std::vector<T>*>(word);
  }

  template <typename T>
  void Add(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void AddTensor(uint64_t tensor) {
    if (!tensor) return;
    for (int64_t size : Shape(tensor)) Add(size);
    Add(DtypeOf(tensor)), AddAddress(tensor);
  }

  // Only which earlier argument, if any, starts at the same address.
  void AddAddress(uint64_t tensor) {
    addresses.push_back(HasData(tensor) ? PD(void*, TensorGetDataPointer, tensor) : nullptr);
    Add(std::find(addresses.begin(), addresses.end(), addresses.back()) - addresses.begin());
  }
};

struct Replay {
  struct Output {
    size_t index;
    std::vector<int64_t> shape;
    int dtype;
  };
  int64_t launch;  // -1 if there is none, as for an empty result
  std::vector<Output> outputs;
};

// A dry card asks Python once for each signature, and from then on gives the same answer itself.
void RunDry(int slot, Call& call) {
  static std::unordered_map<std::string, Replay> replays;
  const Signature signature(slot, call);
  const auto known = replays.find(signature.bytes);
  if (known == replays.end()) {
    CallPython(sim_shared.on_kernel, slot, call);
    Replay& replay = replays[signature.bytes] = {call.replay, {}};
    for (size_t i = 0; i < signature.outputs.size(); ++i) {
      const uint64_t tensor = signature.outputs[i];
      if (!HasData(tensor)) continue;
      replay.outputs.push_back({i, Shape(tensor), DtypeOf(tensor)});
    }
    return;
  }
  for (const auto& [index, shape, dtype] : known->second.outputs) {
    PD(void, TensorSetDims, signature.outputs[index], shape.size(), shape.data());
    sim_allocate(context, signature.outputs[index], dtype);
  }
  if (known->second.launch >= 0) Launch(), Log(kReplay, CurrentStream(), known->second.launch);
}

// Paddle calls a kernel through a bare pointer, with that kernel's own C++ arguments. Both ABIs
// above put pointers and integers in one run of 8-byte words and floats in registers of their
// own, so this one signature receives them all. Python knows how many are real.
template <size_t>
using Word = uint64_t;

template <int slot, size_t... i>
void Kernel(Word<i>... words, double r0, double r1, double r2, double r3) {
  Call call = {{words...}, {r0, r1, r2, r3}, 0, -1};
  context = call.words[0];
  sim_shared.tally->dry ? RunDry(slot, call) : CallPython(sim_shared.on_kernel, slot, call);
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

// Collectives go to links.py, whose list of handlers `kind` indexes.
template <int kind, typename... Arguments>
C_Status Collective(Arguments... arguments) {
  Call call = {{uint64_t(arguments)...}};
  return CallPython(sim_shared.on_collective, kind, call), C_SUCCESS;
}

int module = 0;  // the card that this process holds

}  // namespace

// A tensor's dtype, address, rank and shape in one call, since each from Python is slow.
EXPORT void sim_describe(uint64_t tensor, int64_t* words) {
  const std::vector<int64_t> shape = Shape(tensor);
  words[0] = DtypeOf(tensor);
  words[1] = HasData(tensor) ? PD(int64_t, TensorGetDataPointer, tensor) : 0;
  words[2] = shape.size();
  std::copy(shape.begin(), shape.end(), words + 3);
}

EXPORT void* sim_current_stream() { return Of(CurrentStream()); }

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

// Being loaded first, it can also stand in front of two of Paddle's functions.

// Paddle tells a plugin nothing of an op that it sends to the CPU. But every op picks its kernel
// in phi::KernelFactory::SelectKernelOrThrowError.
#define SELECT_KERNEL                                                                           \
  "_ZNK3phi13KernelFactory24SelectKernelOrThrowErrorERKNSt7__cxx1112basic_stringIcSt11char_tra" \
  "itsIcESaIcEEERKNS_9KernelKeyEb"

struct Selection {
  const void* kernel;
  bool falls_back, is_view;
};

struct KernelKey {
  uint8_t backend;
  int layout, dtype;
};

EXPORT Selection Select(const void*, const std::string&, const KernelKey&, bool) asm(SELECT_KERNEL);

Selection Select(const void* factory, const std::string& name, const KernelKey& given, bool views) {
  static const auto paddles = PaddlesOwn<decltype(Select)>("libphi_core.so", SELECT_KERNEL);
  // The C interface cannot register a kernel for FP8, so phi.py lists these under uint16.
  constexpr int kCpu = 1, kUint16 = 4, kFp8 = 17;
  KernelKey key = given;
  if (key.backend != kCpu && key.dtype == kFp8 && (name == "cast" || name == "index_select")) {
    key.dtype = kUint16;
  }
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

  // Like the vendor's, it lists cards from 0 up, and yet takes a card's number for a module id.
  card.get_device_count = [](size_t* count) {
    return *count = __builtin_popcountll(sim_shared.modules), C_SUCCESS;
  };
  card.get_device_list = [](size_t* ids) {
    for (int i = 0; i < __builtin_popcountll(sim_shared.modules); ++i) ids[i] = i;
    return C_SUCCESS;
  };
  card.get_device = [](C_Device device) { return device->id = module, C_SUCCESS; };
  card.set_device = [](C_Device device) {
    if (!(sim_shared.modules >> device->id & 1)) return C_FAILED;
    return module = device->id, C_SUCCESS;
  };

  // There is no query_event, as the vendor has none. Paddle waits for the event instead.
  card.create_stream = [](C_Device, C_Stream* stream) {
    return *stream = reinterpret_cast<C_Stream>(new Marker), C_SUCCESS;
  };
  card.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new Marker), C_SUCCESS;
  };
  card.destroy_stream = [](C_Device, C_Stream stream) { return delete Of(stream), C_SUCCESS; };
  card.destroy_event = [](C_Device, C_Event event) { return delete Of(event), C_SUCCESS; };
  card.record_event = [](C_Device, C_Stream stream, C_Event event) {
    *Of(event) = *Of(stream);
    return Log(kRecord, stream, reinterpret_cast<int64_t>(event)), C_SUCCESS;
  };
  card.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    Of(stream)->upload = std::max(Of(stream)->upload, Of(event)->upload);
    return Log(kFollow, stream, reinterpret_cast<int64_t>(event)), C_SUCCESS;
  };
  card.synchronize_device = [](C_Device) { return Log(kWaitForAll, nullptr), Waited(uploads); };
  card.synchronize_stream = [](C_Device, C_Stream stream) { return Wait(stream); };
  card.synchronize_event = [](C_Device, C_Event event) { return Wait(event); };

  card.memory_copy_h2d = [](C_Device on, auto... copy) { return Upload(on, nullptr, copy...); };
  card.memory_copy_d2h = [](C_Device on, auto... copy) { return Download(on, nullptr, copy...); };
  card.memory_copy_d2d = [](C_Device on, auto... copy) { return CopyOnCard(on, nullptr, copy...); };
  card.async_memory_copy_h2d = Upload;
  card.async_memory_copy_d2h = Download;
  card.async_memory_copy_d2d = CopyOnCard;

  card.device_memory_allocate = Allocate;
  card.device_memory_deallocate = [](C_Device, void* pointer, size_t size) {
    sim_shared.memory_used -= size;
    return munmap(pointer, size), C_SUCCESS;
  };
  card.host_memory_allocate = [](C_Device, void** pointer, size_t size) {
    return posix_memalign(pointer, kAlignment, size) ? C_FAILED : C_SUCCESS;
  };
  card.host_memory_deallocate = [](C_Device, void* pointer, size_t) {
    return std::free(pointer), C_SUCCESS;
  };
  card.device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  card.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = sim_shared.tally->memory_total, *free = FreeMemory(), C_SUCCESS;
  };

  card.xccl_get_unique_id_size = [](size_t* size) { return *size = 32, C_SUCCESS; };
  card.xccl_get_unique_id = [](C_CCLRootId* id) { return Collective<0>(id->data, id->sz); };
  card.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* group) {
    return Collective<1>(id->data, id->sz, rank, ranks, group);
  };
  card.xccl_all_reduce = Collective<2>;
  card.xccl_all_gather = Collective<3>;
  card.xccl_destroy_comm = nothing;
  card.xccl_group_start = nothing;
  card.xccl_group_end = nothing;

  if (sim_shared.on_load) sim_shared.on_load();
}
