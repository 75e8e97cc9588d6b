// Registers the ops with the TensorFlow that loads this library.
//
// It uses only TensorFlow's C interface, whose ABI is stable, and looks those functions up as it is loaded. So the
// library builds where TensorFlow is not installed, as in pip's own environment, and is tied to no release of it.
#include <dlfcn.h>

#include <array>
#include <map>
#include <utility>

#include "op.h"

namespace squad_job {
namespace {

void* const framework = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
bool has_all_functions = framework != nullptr;

template <class Function>
Function* find(const char* name) {
  void* const address = framework ? dlsym(framework, name) : nullptr;
  has_all_functions &= address != nullptr;
  return reinterpret_cast<Function*>(address);
}

struct Status;
struct Handle;  // TF_Tensor
struct Context;
struct Construction;
struct Builder;
using Copy = void(Context*, Handle* from, Handle* to);

#define IMPORT(name, ...) const auto name = find<__VA_ARGS__>(#name)
IMPORT(TF_NewStatus, Status*());
IMPORT(TF_DeleteStatus, void(Status*));
IMPORT(TF_SetStatus, void(Status*, int code, const char*));
IMPORT(TF_GetCode, int(const Status*));
IMPORT(TF_TensorType, Type(const Handle*));
IMPORT(TF_NumDims, int(const Handle*));
IMPORT(TF_Dim, int64_t(const Handle*, int));
IMPORT(TF_TensorData, void*(const Handle*));
IMPORT(TF_TensorByteSize, size_t(const Handle*));
IMPORT(TF_DeleteTensor, void(Handle*));
IMPORT(TF_GetInput, void(Context*, int, Handle**, Status*));
IMPORT(TF_GetInputTensorFromVariable,
       void(Context*, int, bool locked, bool variant, bool sparse, Copy*, Handle**, Status*));
IMPORT(TF_ForwardInputOrAllocateOutput, Handle*(Context*, const int* inputs, int count, int output,
                                                const int64_t* shape, int rank, int* taken, Status*));
IMPORT(TF_OpKernelContext_Failure, void(Context*, Status*));
IMPORT(TF_OpKernelConstruction_GetAttrInt64, void(Construction*, const char*, int64_t*, Status*));
IMPORT(TF_OpKernelConstruction_GetAttrFloat, void(Construction*, const char*, float*, Status*));
IMPORT(TF_OpKernelConstruction_GetAttrBool, void(Construction*, const char*, unsigned char*, Status*));
IMPORT(TF_OpKernelConstruction_GetAttrType, void(Construction*, const char*, int*, Status*));
IMPORT(TF_NewOpDefinitionBuilder, Builder*(const char*));
IMPORT(TF_OpDefinitionBuilderAddInput, void(Builder*, const char*));
IMPORT(TF_OpDefinitionBuilderAddOutput, void(Builder*, const char*));
IMPORT(TF_OpDefinitionBuilderAddAttr, void(Builder*, const char*));
IMPORT(TF_OpDefinitionBuilderSetShapeInferenceFunction, void(Builder*, void (*)(void*, Status*)));
IMPORT(TF_ShapeInferenceContextSetUnknownShape, void(void*, Status*));
IMPORT(TF_RegisterOpDefinition, void(Builder*, Status*));
IMPORT(TF_NewKernelBuilder, Builder*(const char* op, const char* device, void* (*)(Construction*),
                                     void (*)(void*, Context*), void (*)(void*)));
IMPORT(TF_RegisterKernelBuilder, void(const char*, Builder*, Status*));

constexpr int kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13;

struct OwnStatus {
  Status* const status = TF_NewStatus();
  ~OwnStatus() { TF_DeleteStatus(status); }
};

// An op at one place in a graph.
struct Kernel {
  const Op& op;
  std::map<std::string, double> attributes;
};

class TensorFlowCall : public Call, OwnStatus {
 public:
  TensorFlowCall(const Kernel& kernel, Context* context) : kernel_(kernel), context_(context) {}
  ~TensorFlowCall() override {
    for (Handle* each : variables_) TF_DeleteTensor(each);
  }

  void run() {
    try {
      return kernel_.op.compute(*this);
    } catch (const Refused&) {
    } catch (const std::invalid_argument& error) {
      TF_SetStatus(status, kInvalidArgument, error.what());
    } catch (const std::bad_alloc&) {
      TF_SetStatus(status, kResourceExhausted, "out of memory");
    } catch (const std::exception& error) {
      TF_SetStatus(status, kInternal, error.what());
    }
    TF_OpKernelContext_Failure(context_, status);
  }

  Tensor input(int number) override {
    Handle* handle = nullptr;
    TF_GetInput(context_, number, &handle, status);
    return released(handle);
  }

  Tensor variable(int number) override {
    Handle* handle = nullptr;
    TF_GetInputTensorFromVariable(context_, number, false, false, false, copy, &handle, status);
    const Tensor tensor = described(handle);
    variables_.push_back(handle);
    return tensor;
  }

  Tensor output(int number, Type type, const Shape& shape, int reusable) override {
    int taken;
    const Tensor tensor = released(TF_ForwardInputOrAllocateOutput(context_, &reusable, reusable >= 0, number,
                                                                   shape.data(), shape.size(), &taken, status));
    require(tensor.type == type, "an output is not of the type that the op declares");
    return tensor;
  }

  double attribute(const std::string& name) override { return kernel_.attributes.at(name); }

 private:
  struct Refused {};  // by TensorFlow, which has put the reason in `status`

  Tensor described(Handle* handle) {
    if (TF_GetCode(status)) throw Refused();
    Tensor tensor = {TF_TensorType(handle), Shape(TF_NumDims(handle)), TF_TensorData(handle)};
    for (size_t axis = 0; axis < tensor.shape.size(); axis++) tensor.shape[axis] = TF_Dim(handle, axis);
    return tensor;
  }

  // Describes a tensor and frees its handle, which would keep an output from reusing the memory. The context owns that.
  Tensor released(Handle* handle) {
    const Tensor tensor = described(handle);
    TF_DeleteTensor(handle);
    return tensor;
  }

  // Gives a variable memory of its own, if an earlier read of it is still in use.
  static void copy(Context*, Handle* from, Handle* to) {
    if (const size_t size = TF_TensorByteSize(from)) std::memcpy(TF_TensorData(to), TF_TensorData(from), size);
    TF_DeleteTensor(from);
    TF_DeleteTensor(to);
  }

  const Kernel& kernel_;
  Context* const context_;
  std::vector<Handle*> variables_;
};

// TensorFlow has already checked that each declared attribute is there, and of its kind.
double read_attribute(Construction* construction, const std::string& name, const std::string& kind) {
  const auto read = [&](auto getter, auto value) {
    getter(construction, name.c_str(), &value, OwnStatus().status);
    return double(value);
  };
  if (kind == "int") return read(TF_OpKernelConstruction_GetAttrInt64, int64_t{});
  if (kind == "float") return read(TF_OpKernelConstruction_GetAttrFloat, float{});
  if (kind == "bool") return read(TF_OpKernelConstruction_GetAttrBool, uint8_t{});
  return read(TF_OpKernelConstruction_GetAttrType, int{});
}

const std::vector<Op>& ops = *new std::vector<Op>(all_ops());  // never freed, as kernels may outlive static objects

// The C interface passes no argument of ours to this function, so each op needs an instance of its own.
template <size_t kNumber>
void* make_kernel(Construction* construction) {
  Kernel* const kernel = new Kernel{ops[kNumber], {}};
  for (const std::string& declared : kernel->op.attributes) {
    const std::string name = declared.substr(0, declared.find(':'));
    kernel->attributes[name] = read_attribute(construction, name, declared.substr(name.size() + 2));
  }
  return kernel;
}

void register_op(const Op& op, void* (*make)(Construction*)) {
  const std::string name = OP_PREFIX + op.name;  // The build defines it, so that instruction sets do not clash.
  Builder* const definition = TF_NewOpDefinitionBuilder(name.c_str());
  for (const std::string& each : op.attributes) TF_OpDefinitionBuilderAddAttr(definition, each.c_str());
  for (const std::string& each : op.inputs) TF_OpDefinitionBuilderAddInput(definition, each.c_str());
  for (const std::string& each : op.outputs) TF_OpDefinitionBuilderAddOutput(definition, each.c_str());
  TF_OpDefinitionBuilderSetShapeInferenceFunction(definition, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(definition, OwnStatus().status);
  const auto run = [](void* kernel, Context* context) { TensorFlowCall(*static_cast<Kernel*>(kernel), context).run(); };
  const auto free = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  TF_RegisterKernelBuilder(name.c_str(), TF_NewKernelBuilder(name.c_str(), "CPU", make, run, free), OwnStatus().status);
}

template <size_t... kNumbers>
bool register_ops(std::index_sequence<kNumbers...>) {
  const std::array makers = {make_kernel<kNumbers>...};
  for (size_t n = 0; n < ops.size(); n++) register_op(ops[n], makers.at(n));
  return true;
}

constexpr size_t kMostOps = 32;
[[maybe_unused]] const bool is_registered = has_all_functions && register_ops(std::make_index_sequence<kMostOps>());

}  // namespace

// oneDNN is part of TensorFlow's library. Given no pool of threads, as here, it works on the calling one.
bool gemm(Type type, bool transpose_a, bool transpose_b, int64_t m, int64_t n, int64_t k, Operand a, Operand b,
          Operand c) {
  using Gemm = int(char, char, int64_t m, int64_t n, int64_t k, float alpha, const void* a, int64_t, const void* b,
                   int64_t, float beta, void* c, int64_t);
  static Gemm* const of_float32 = reinterpret_cast<Gemm*>(dlsym(framework, "dnnl_sgemm"));
  static Gemm* const of_bfloat16 = reinterpret_cast<Gemm*>(dlsym(framework, "dnnl_gemm_bf16bf16f32"));
  Gemm* const function = type == Type::kFloat32 ? of_float32 : of_bfloat16;
  return function && !function("NT"[transpose_a], "NT"[transpose_b], m, n, k, 1, a.data, a.row_step, b.data, b.row_step,
                               0, c.data, c.row_step);
}

}  // namespace squad_job

// Python asks whether to use the op Multiply for a type. On Arm, TensorFlow's own products are the fast ones.
extern "C" __attribute__((visibility("default"))) bool multiplies([[maybe_unused]] squad_job::Type type) {
#if defined(__x86_64__)
  float a = 0, b = 0, c;
  return squad_job::gemm(type, false, false, 1, 1, 1, {&a, 1}, {&b, 1}, {&c, 1});
#else
  return false;
#endif
}

#if defined(__x86_64__)
// Python asks these of the baseline build, before it loads a faster one. They cover the flags in build.py.
extern "C" __attribute__((visibility("default"))) bool runs_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

extern "C" __attribute__((visibility("default"))) bool runs_avx512() {
  return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

// Intel's processors multiply pairs of bfloat16 no faster than float32, so they are spared the conversions.
extern "C" __attribute__((visibility("default"))) bool runs_avx512bf16() {
  return runs_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}
#endif
