// NCCL's sum and broadcast, between processes on one machine.
//
// A collective runs on its stream, and sends this rank's values to each peer over a socket, a chunk at a time. It fails
// as NCCL's kernels do: with a peer lost, it waits until the communicator is aborted, and then ends with no error and
// a partial result. With SIMULATED_GPU_LINK_GB_S, it also takes the time of a ring allreduce on links of that speed.
//
// Faults:
// - "fail FUNCTION" makes that function return an error.
// - "die in FUNCTION" kills the process half way through a collective.
// - "abort in FUNCTION" does what an aborted kernel does half way: it goes on sending, but not its values. So the peers
//   end with no error and a wrong result, and only then does the process die.
// - "report lost peers" raises an asynchronous error, as NCCL does across a network but not over NVLink.
#include <cuda_fp16.h>
#include <nccl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#include "simulation.h"

constexpr size_t CHUNK_BYTES = 32 << 10;  // A socket holds it, so all ranks can send before any receives.
constexpr double MEETING_SECONDS = 60;

struct ncclComm {
  int rank;
  std::vector<int> sockets;  // by the peer's rank
  std::atomic<bool> is_freed{false};
  std::atomic<ncclResult_t> async_error{ncclSuccess};
};

// Real NCCL would read freed memory here, and might get away with it.
static ncclComm& alive(ncclComm_t communicator) {
  if (communicator->is_freed) {
    std::fputs("A communicator was used after it was aborted or destroyed.\n", stderr);
    std::abort();
  }
  return *communicator;
}

// Returns false if the communicator was aborted first.
static bool receive(ncclComm& communicator, int peer, char* data, size_t bytes) {
  pollfd from{communicator.sockets[peer], POLLIN};
  while (bytes && !communicator.is_freed) {
    if (poll(&from, 1, 1) <= 0) continue;
    if (const auto received = read(from.fd, data, bytes); received > 0) {
      data += received;
      bytes -= received;
    } else {
      if (take_fault("report lost peers")) communicator.async_error = ncclRemoteError;
      from.fd = -1;  // poll() now only sleeps.
    }
  }
  return !bytes;
}

// Folds one rank's chunk into the result. The ranks come in order.
using Combine = std::function<void(int rank, const char* chunk, char* result, size_t bytes)>;

static std::string exchange(ncclComm& communicator, const char* input, char* output, size_t bytes, bool dies,
                            bool aborts, const Combine& combine) {
  // Where the memory keeps no data, the ranks still wait for each other.
  const bool has_data = keeps_data(output);
  const size_t total = has_data ? bytes : 1, ranks = communicator.sockets.size();
  std::vector<char> own(CHUNK_BYTES), theirs(CHUNK_BYTES);
  for (size_t done = 0; done < total; done += CHUNK_BYTES) {
    const size_t size = std::min(CHUNK_BYTES, total - done);
    const bool is_past_half = done + size > total / 2;
    if (dies && is_past_half) raise(SIGKILL);
    if (has_data) std::memcpy(own.data(), input + done, size);
    if (aborts && is_past_half) std::memset(own.data(), 0, size);
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != communicator.rank) send(communicator.sockets[peer], own.data(), size, MSG_NOSIGNAL);
    }
    for (int peer = 0; peer < ranks; ++peer) {
      const bool is_own = peer == communicator.rank;
      if (!is_own && !receive(communicator, peer, theirs.data(), size)) return "aborted";
      if (has_data) combine(peer, (is_own ? own : theirs).data(), output + done, size);
    }
  }
  if (aborts) {
    sleep(1);
    raise(SIGKILL);
  }
  static const double link = setting("SIMULATED_GPU_LINK_GB_S", INFINITY) * 1e9;
  std::this_thread::sleep_for(std::chrono::duration<double>(2.0 * (ranks - 1) / ranks * bytes / link));
  return std::to_string(bytes);
}

static ncclResult_t enqueue(const std::string& name, const void* input, void* output, size_t bytes,
                            ncclComm_t communicator, cudaStream_t stream, Combine combine) {
  auto& own = alive(communicator);
  if (take_fault("fail " + name)) return ncclSystemError;
  const bool dies = take_fault("die in " + name), aborts = take_fault("abort in " + name);
  CUstream_st::of(stream).block_on(name, [=, &own] {
    return exchange(own, static_cast<const char*>(input), static_cast<char*>(output), bytes, dies, aborts, combine);
  });
  return ncclSuccess;
}

template <class Number, class Sum = Number>
static ncclResult_t all_reduce(const void* input, void* output, size_t count, ncclComm_t communicator,
                               cudaStream_t stream) {
  auto add = [](int rank, const char* chunk, char* result, size_t bytes) {
    const auto* terms = reinterpret_cast<const Number*>(chunk);
    auto* sums = reinterpret_cast<Number*>(result);
    for (size_t n = 0; n < bytes / sizeof(Number); ++n) sums[n] = Sum(terms[n]) + (rank ? Sum(sums[n]) : Sum(0));
  };
  return enqueue("ncclAllReduce", input, output, count * sizeof(Number), communicator, stream, add);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (operation != ncclSum) return ncclInvalidArgument;
  if (type == ncclFloat32) return all_reduce<float>(input, output, count, communicator, stream);
  if (type == ncclFloat16) return all_reduce<__half, float>(input, output, count, communicator, stream);
  return ncclInvalidArgument;
}

// Horovod broadcasts every tensor as bytes.
ncclResult_t ncclBroadcast(const void* input, void* output, size_t bytes, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (type != ncclChar) return ncclInvalidArgument;
  auto keep_the_roots = [root](int rank, const char* chunk, char* result, size_t size) {
    if (rank == root) std::memcpy(result, chunk, size);
  };
  return enqueue("ncclBroadcast", input, output, bytes, communicator, stream, keep_the_roots);
}

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::snprintf(id->internal, sizeof id->internal, "simulated-nccl-%d-%f", getpid(), now());
  return ncclSuccess;
}

// Each pair of ranks has a socket of its own, named in Linux's abstract namespace. The lower rank listens.
static int connect_pair(const ncclUniqueId& id, int rank, int peer) {
  sockaddr_un address{AF_UNIX};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d-%d", id.internal, std::min(rank, peer),
                std::max(rank, peer));
  const auto* name = reinterpret_cast<sockaddr*>(&address);
  const bool listens = rank < peer;
  const int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | (listens ? SOCK_NONBLOCK : 0), 0);
  if (listens && (bind(own, name, sizeof address) || listen(own, 1))) return -1;
  int connection = -1;
  for (const double deadline = now() + MEETING_SECONDS; connection < 0 && now() < deadline; usleep(1000)) {
    connection = listens ? accept4(own, nullptr, nullptr, SOCK_CLOEXEC) : connect(own, name, sizeof address) ? -1 : own;
  }
  if (connection != own) close(own);
  return connection;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  if (take_fault("fail ncclCommInitRank")) return ncclSystemError;
  CUdevice device;
  cuCtxGetDevice(&device);
  trace("ncclCommInitRank", "rank " + std::to_string(rank) + " on device " + std::to_string(device));
  std::vector<int> sockets(ranks, -1);
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank && (sockets[peer] = connect_pair(id, rank, peer)) < 0) return ncclSystemError;
  }
  *communicator = new ncclComm{rank, sockets};
  return ncclSuccess;
}

// It is never deleted, so that a later use can be told.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  if (!communicator) return ncclSuccess;
  alive(communicator).is_freed = true;
  for (int socket : communicator->sockets) shutdown(socket, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) { return ncclCommAbort(communicator); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error) {
  if (!communicator) return ncclInvalidArgument;
  *error = alive(communicator).async_error;
  return ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) { return ncclResult_t(give(version, NCCL_VERSION_CODE)); }

// NCCL's own words.
const char* ncclGetErrorString(ncclResult_t error) {
  if (error == ncclRemoteError) return "remote process exited or there was a network error";
  if (error == ncclSystemError) return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
  return "invalid argument (run with NCCL_DEBUG=WARN for details)";
}

// Horovod links these too, but the job must not need them.

ncclResult_t ncclGroupStart() { return ncclInvalidUsage; }
ncclResult_t ncclGroupEnd() { return ncclInvalidUsage; }
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }

ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}
