// The devices and their contexts. There are SIMULATED_GPUS of them, and each describes itself as an H100, but
// for what SIMULATED_GPU_CAPABILITY (such as 80) and SIMULATED_GPU_SHARED_KB (for a block) say.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "simulation.h"

constexpr int CUDA_12_9 = 12090;
constexpr size_t MEMORY = size_t{80} << 30;
constexpr char NAME[] = "Simulated H100";

struct CUctx_st {
  CUdevice device;
};

static thread_local CUcontext current_context;

static CUcontext context_of(CUdevice device) {
  static CUctx_st contexts[64];
  contexts[device].device = device;
  return &contexts[device];
}

static int attribute(CUdevice_attribute name) {
  static const int capability = setting("SIMULATED_GPU_CAPABILITY", 90), shared = setting("SIMULATED_GPU_SHARED_KB", 227);
  static const auto& attributes = *new std::map<CUdevice_attribute, int>{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'980'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'619'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
      {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 64 << 10},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 2'147'483'647},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65'535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65'535},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 64 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 64 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, (shared + 1) << 10},
      {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, 1 << 10},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
  };
  auto found = attributes.find(name);
  return found == attributes.end() ? 0 : found->second;
}

// The driver's API.

CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_12_9); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "a simulated error"); }
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
CUresult cuDeviceGetCount(int* count) { return give(count, setting("SIMULATED_GPUS", 1)); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) { return give(value, attribute(name)); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, MEMORY); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return give(can, 0); }

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
  *major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  return give(minor, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  std::snprintf(name, room, NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  std::snprintf(id, room, "0000:%02x:00.0", device + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, device + 1, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = MEMORY;
  return give(free, MEMORY);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  trace("open device", std::to_string(device));
  return give(context, context_of(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current_context); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current_context, context); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current_context ? current_context->device : 0); }

// The runtime's API.

const char* cudaGetErrorName(cudaError_t) { return "a simulated error"; }
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }
cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return cudaError_t(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int* device) { return cudaError_t(cuCtxGetDevice(device)); }

// As in CUDA 12, it opens a context on the device, which takes memory there.
cudaError_t cudaSetDevice(int device) {
  if (current_context != context_of(device)) cuDevicePrimaryCtxRetain(&current_context, device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(name), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  auto& own = *properties = {};
  std::strcpy(own.name, NAME);
  own.totalGlobalMem = MEMORY;
  own.major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  own.multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  own.clockRate = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  own.warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  own.regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  own.sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  own.maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  own.maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  for (int axis = 0; axis < 3; ++axis) {
    own.maxThreadsDim[axis] = attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis));
    own.maxGridSize[axis] = attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis));
  }
  return cudaSuccess;
}
