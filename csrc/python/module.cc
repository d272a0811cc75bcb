// hpu_runner.ops.cpu._native. Its stub, _native.pyi, says what each name is for.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/embedding.h"
#include "ops/experts.h"
#include "ops/heads.h"
#include "ops/latent_attend.h"
#include "ops/lora.h"
#include "ops/program.h"
#include "python/convert.h"
#include "runtime/paths.h"

namespace hpu_runner {
namespace {

using namespace nb::literals;
template <class T>
using Shared = std::shared_ptr<T>;
using Dims = std::array<Index, 4>;

KvCache::Layout layout_of(const std::vector<Dims>& groups) {
  KvCache::Layout layout;
  for (const Dims& d : groups) layout.push_back({d[0], d[1], d[2], d[3] != 0});
  return layout;
}

// Lets other Python threads run, but none of them on this machine.
class Exclusive {
 public:
  explicit Exclusive(Machine& machine) : lock_(machine.busy) {}

 private:
  nb::gil_scoped_release released_;
  std::lock_guard<std::mutex> lock_;
};

void bind_machine(nb::module_& m) {
  m.def(
      "supported_paths",
      [](bool emulated) {
        std::vector<std::string> names;
        for (const Path& path : supported_paths()) {
          if (emulated || !path.emulated) names.push_back(path.name);
        }
        return names;
      },
      "emulated"_a = false);

  nb::class_<Machine>(m, "Machine")
      .def("__init__",
           [](Machine* self, const std::string& name, int threads) {
             require(threads > 0, "a machine needs a thread");
             for (const Path& path : supported_paths()) {
               if (path.name != name) continue;
               const Kernels* kernels = path.open();
               if (!kernels) throw std::system_error(errno, std::generic_category());
               return void(new (self) Machine(*kernels, threads));
             }
             require(false, "this CPU has no such path");
           })
      .def("census",
           [](Machine& machine, const nb::callable& work) {
             std::vector<std::vector<Index>> jobs;
             const auto point_at = [&](decltype(&jobs) census) {
               Exclusive scope(machine);
               machine.pool.census = census;
             };
             point_at(&jobs);
             const nb::object result = nb::steal(PyObject_CallNoArgs(work.ptr()));
             point_at(nullptr);
             if (!result) throw nb::python_error();
             return jobs;
           })
      .def("close", [](Machine& machine) {
        Exclusive scope(machine);
        machine.pool.stop();
        machine.weights = {};  // whose last pages would outlive the ops
        machine.tiles = machine.inner = machine.outer = machine.per_thread = {};
      });

  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBfloat16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("nibbles", Format::kNibbles)
      .value("coded_float32", Format::kCodedFloat32)
      .value("coded_bfloat16", Format::kCodedBfloat16);

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("tanh", Activation::kTanh);

  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<Shared<Machine>, Format, Index>())
      .def("block_bytes",
           [](const KvCache& cache, const std::vector<Dims>& groups) {
             return cache.block_bytes(layout_of(groups));
           })
      .def("allocate",
           [](KvCache& cache, const std::vector<Dims>& groups, Index blocks) {
             Exclusive scope(*cache.machine);
             cache.allocate(layout_of(groups), blocks);
           })
      .def("fill",
           [](KvCache& cache, const std::vector<int32_t>& blocks, float value) {
             Exclusive scope(*cache.machine);
             cache.fill(blocks, value);
           })
      .def("copy", [](KvCache& cache, const In<int32_t>& pairs) {
        Exclusive scope(*cache.machine);
        cache.copy(span_of(pairs));
      });
}

void bind_ops(nb::module_& m) {
  nb::class_<Op>(m, "Op");

  nb::class_<Codebook>(m, "Codebook")
      .def(nb::init<Index, bool, std::array<int8_t, 16>, Index, std::vector<int32_t>>());

  nb::class_<Linear, Op>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, const Shared<Machine>& machine, Format format, const nb::list& weights,
             const In<float>& bias, Activation activation, bool gated, std::array<float, 2> clamp,
             const Codebook* codebook) {
            std::vector<StoredMatrix> parts;
            for (nb::handle part : weights) {
              parts.push_back(codebook ? stored_codes(part)
                                       : stored_matrix(nb::cast<Weights>(part, false)));
            }
            Exclusive scope(*machine);
            new (self) Linear(machine, format, parts, span_of(bias), activation, gated,
                              {clamp[0], clamp[1]}, codebook);
          },
          "machine"_a, "format"_a, "weights"_a, "bias"_a, "activation"_a, "gated"_a, "clamp"_a,
          "codebook"_a.none() = nb::none());

  nb::class_<Embedding, Op>(m, "Embedding")
      .def(nb::init<Shared<Linear>, Index, Shared<Linear>, Shared<Linear>>(), "tokens"_a,
           "first_token"_a, "positions"_a.none(), "token_types"_a.none());

  nb::class_<Add, Op>(m, "Add").def(nb::init<Shared<Machine>>());
  nb::class_<Multiply, Op>(m, "Multiply").def(nb::init<Shared<Machine>>());
  nb::class_<Activate, Op>(m, "Activate").def(nb::init<Shared<Machine>, Activation>());
  nb::class_<Scale, Op>(m, "Scale").def(nb::init<Shared<Machine>, float>());
  nb::class_<Weigh, Op>(m, "Weigh").def(nb::init<Shared<Machine>, Index>());

  nb::class_<ClampedGate, Op>(m, "ClampedGate")
      .def("__init__", [](ClampedGate* self, Shared<Machine> machine, float limit, float slope) {
        new (self) ClampedGate(machine, {limit, slope});
      });

  nb::class_<AddNorm, Op>(m, "AddNorm")
      .def("__init__", [](AddNorm* self, Shared<Machine> machine, const In<float>& weight,
                          const In<float>& bias, float eps, bool centered) {
        new (self) AddNorm(machine, span_of(weight), span_of(bias), eps, centered);
      });

  nb::class_<HeadNorm, Op>(m, "HeadNorm").def(nb::init<Shared<AddNorm>>());

  nb::class_<Mlp, Op>(m, "Mlp").def(nb::init<Shared<Linear>, Shared<Linear>>());

  nb::class_<Route, Op>(m, "Route")
      .def("__init__", [](Route* self, Shared<Linear> router, Index top_k, bool normalize,
                          bool sigmoid, float scale, std::array<Index, 3> groups,
                          const In<float>& bias) {
        const auto [total, kept, judges] = groups;
        new (self)
            Route(router, {top_k, normalize, sigmoid, scale, total, kept, judges}, span_of(bias));
      });

  nb::class_<MixExperts, Op>(m, "MixExperts")
      .def(nb::init<Shared<Machine>, std::vector<Shared<Mlp>>, Index>());
}

void bind_attention(nb::module_& m) {
  nb::class_<Rotary, Op>(m, "Rotary")
      .def("__init__", [](Rotary* self, Shared<Machine> machine, const In<float, nb::ndim<2>>& cos,
                          const In<float>& sin, bool interleaved, Index rest) {
        new (self) Rotary(machine, span_of(cos), span_of(sin), cos.shape(1), interleaved, rest);
      });

  nb::class_<WriteCache, Op>(m, "WriteCache")
      .def("__init__", [](WriteCache* self, Shared<KvCache> cache, Index group, Index layer) {
        new (self) WriteCache(cache, {group, layer});
      });

  nb::class_<Attend, Op>(m, "Attend")
      .def("__init__", [](Attend* self, Shared<KvCache> cache, Index group, Index layer, Dims d,
                          float scale, bool causal, Index window, float soft_cap,
                          const In<float>& bias, const In<float>& sinks) {
        new (self) Attend(cache, {group, layer}, {d[0], d[1], d[2], d[3]}, scale,
                          {causal, window, soft_cap, span_of(bias), span_of(sinks)});
      });

  nb::class_<HeadLinear, Op>(m, "HeadLinear")
      .def(nb::init<Shared<Machine>, std::vector<Shared<Linear>>>());
  nb::class_<JoinHeads, Op>(m, "JoinHeads").def(nb::init<Shared<Machine>, Index>());
  nb::class_<LatentAttend, Op>(m, "LatentAttend")
      .def(nb::init<Shared<HeadLinear>, Shared<Attend>, Shared<HeadLinear>>());

  nb::class_<Attention, Op>(m, "Attention")
      .def(
          "__init__",
          [](Attention* self, Shared<Linear> projection, Shared<AddNorm> query_norm,
             Shared<AddNorm> key_norm, Shared<Rotary> rotary, Shared<Attend> attend,
             Shared<Linear> output) {
            new (self) Attention({projection, query_norm, key_norm, rotary, attend, output});
          },
          "projection"_a, "query_norm"_a.none(), "key_norm"_a.none(), "rotary"_a.none(), "attend"_a,
          "output"_a);
}

void bind_lora(nb::module_& m) {
  nb::class_<Seating>(m, "Seating")
      .def(nb::init<>())
      .def("assign", [](Seating& self, const In<int32_t>& seats) { self.assign(span_of(seats)); });

  nb::class_<LowRankUpdate>(m, "LowRankUpdate")
      .def(nb::init<Shared<Linear>, Shared<Seating>, std::vector<Index>, Index, bool>())
      .def("put", [](LowRankUpdate& self, Index seat, Index part, const In<float>& a,
                     const In<float>& b) { self.put(seat, part, span_of(a), span_of(b)); });
}

void bind_step(nb::module_& m) {
  nb::class_<Pass>(m, "Pass").def(
      "__init__", [](Pass* self, nb::handle meta, Index group, Index block_size) {
        Fields fields;
        new (self) Pass(fields.part(meta.attr("prefill"), group),
                        fields.part(meta.attr("decode"), group), fields.ints(meta, "positions"),
                        fields.ints(meta.attr("cache_slots")[nb::int_(group)]),
                        fields.ints(meta, "token_types"), block_size);
      });

  using Recorded = std::tuple<Shared<Op>, std::vector<size_t>, std::vector<size_t>>;
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, Shared<Machine> machine, const std::vector<Recorded>& recorded) {
             std::vector<Program::Instruction> instructions;
             for (const auto& [op, in, out] : recorded) instructions.push_back({op, in, out});
             new (self) Program(machine, instructions);
           })
      .def(
          "run",
          [](const Program& program, const std::vector<Out<float, nb::ndim<2>>>& arrays,
             const std::vector<const Pass*>& passes, const std::optional<In<int32_t>>& ids) {
            std::vector<Matrix> buffers;
            for (const auto& array : arrays) buffers.push_back(matrix_of(array));
            Exclusive scope(*program.machine);
            program.run({passes, ids ? span_of(*ids) : IntSpan{}}, buffers);
          },
          "buffers"_a.noconvert(), "passes"_a = nb::tuple(), "ids"_a.noconvert() = nb::none());

  m.def("sample", [](Machine& machine, const Out<float, nb::ndim<2>>& logits, nb::handle options,
                     nb::handle results) {
    Fields fields;
    const Sampling sampling = fields.sampling(options);
    const Samples samples = fields.samples(results);
    Exclusive scope(machine);
    sample(machine, matrix_of(logits), sampling, samples);
  });
}

}  // namespace
}  // namespace hpu_runner

NB_MODULE(_native, m) {
  nanobind::set_leak_warnings(false);  // a host program may well hold its model to the very end
  hpu_runner::bind_machine(m);
  hpu_runner::bind_ops(m);
  hpu_runner::bind_attention(m);
  hpu_runner::bind_lora(m);
  hpu_runner::bind_step(m);
}
