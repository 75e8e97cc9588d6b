// Loading and launching kernels, one at a time or as the CUDA graph that XLA makes of a program.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <utility>

#include "simulation.h"

struct CUmod_st {};
struct CUfunc_st {};
struct CUgraphNode_st {};
struct CUgraphExec_st : CUgraph_st {};

constexpr int MOST_THREADS = 1024, REGISTERS = 32, BLOCKS_AT_ONCE = 2;

static CUresult launch_kernel(CUstream stream) {
  CUstream_st::of(stream).launch("kernel", 1);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, new CUmod_st); }
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) { return cuModuleLoadData(module, image); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give(function, new CUfunc_st); }

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

// A program's constants. Their size is in the binary, which is not read, so each gets more than enough.
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule, const char*) {
  constexpr size_t plenty = 1 << 30;
  if (bytes) *bytes = plenty;
  return cuMemAlloc(address, plenty);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, MOST_THREADS);
  return give(value, name == CU_FUNC_ATTRIBUTE_NUM_REGS ? REGISTERS : 0);
}

// A kernel must ask for any shared memory beyond 48 KB.
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute name, int value) {
  if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  int most;
  cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0);
  trace("shared memory", std::to_string(value));
  return value <= most ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return give(blocks, BLOCKS_AT_ONCE);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t, unsigned) {
  return give(blocks, BLOCKS_AT_ONCE);
}

CUresult cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, CUfunction, CUoccupancyB2DSize, size_t, int) {
  *blocks = BLOCKS_AT_ONCE * 132;
  return give(threads, MOST_THREADS);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return launch_kernel(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return launch_kernel(config->hStream);
}

// Graphs.

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new CUgraph_st); }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return cuGraphCreate(&CUstream_st::of(stream).capturing, 0);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                                     CUstreamCaptureMode) {
  return give(&CUstream_st::of(stream).capturing, graph);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return give(graph, std::exchange(CUstream_st::of(stream).capturing, nullptr));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, CUstream_st::of(stream).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

static CUgraphNode_st any_node;

static CUresult add_node(CUgraphNode* node, CUgraph graph, size_t kernels) {
  graph->kernels += kernels;
  return give(node, &any_node);
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t) {
  return add_node(node, graph, 0);
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, CUgraph child) {
  return add_node(node, graph, child->kernels);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_KERNEL_NODE_PARAMS*) {
  return add_node(node, graph, 1);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_MEMCPY3D*,
                              CUcontext) {
  return add_node(node, graph, 1);
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_MEMSET_NODE_PARAMS*, CUcontext) {
  return add_node(node, graph, 1);
}

CUresult cuGraphAddNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                           CUgraphNodeParams* parameters) {
  return add_node(node, graph, parameters->type == CU_GRAPH_NODE_TYPE_GRAPH ? parameters->graph.graph->kernels : 1);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  if (nodes) std::fill_n(nodes, *count, &any_node);
  return nodes ? CUDA_SUCCESS : give(count, graph->kernels);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return cuGraphGetNodes(graph, nodes, count);
}

CUresult cuGraphNodeGetType(CUgraphNode, CUgraphNodeType* type) { return give(type, CU_GRAPH_NODE_TYPE_KERNEL); }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* program, CUgraph graph, unsigned long long) {
  return give(program, new CUgraphExec_st{*graph});
}

CUresult cuGraphExecUpdate(CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo* outcome) {
  return give(&outcome->result, CU_GRAPH_EXEC_UPDATE_SUCCESS);
}

CUresult cuGraphLaunch(CUgraphExec program, CUstream stream) {
  CUstream_st::of(stream).launch("graph", program->kernels);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice, CUgraphMem_attribute, void* bytes) {
  return give(static_cast<cuuint64_t*>(bytes), 0);
}

// The runtime's API, which TensorFlow's and Horovod's own kernels use.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return cudaError_t(launch_kernel(stream));
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void*) { return cudaError_t(give(function, new CUfunc_st)); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = MOST_THREADS;
  attributes->numRegs = REGISTERS;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return cudaError_t(give(blocks, BLOCKS_AT_ONCE));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaError_t(cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(status)));
}

// nvcc turns `kernel<<<grid, block, bytes, stream>>>()` into calls of these.
extern "C" {

static thread_local CUstream configured_stream;

void** __cudaRegisterFatBinary(void*) { return new void*; }

CUresult __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream stream) { return give(&configured_stream, stream); }

CUresult __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, CUstream* stream) {
  *grid = *block = dim3();
  *bytes = 0;
  return give(stream, configured_stream);
}
}
