// Runs an op's tasks on the calling thread and on helpers. No result depends on which thread takes a task.
//
// Helpers take only the cores that the running ops leave free. So each of two lanes has half of them, and a lane that
// is left alone has all.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "op.h"

namespace squad_job {
namespace {

// Flushes denormal numbers to 0 while it lives, as TensorFlow's own ops do. They are many times slower.
class WithoutDenormals {
 public:
#if defined(__x86_64__)
  WithoutDenormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(before_); }
#else
  WithoutDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" : : "r"(before_ | 1 << 24) : "memory");
  }
  ~WithoutDenormals() { asm volatile("msr fpcr, %0" : : "r"(before_) : "memory"); }
#endif

 private:
  uint64_t before_;
};

std::atomic<int64_t> working_threads{0};

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task, int64_t threads)
      : count_(count), threads_(threads), task_(task) {}

  // Takes tasks until none is left, or until a helper exceeds the thread limit. A late helper never touches `task_`.
  void work(bool is_helper) {
    const WithoutDenormals flushing;
    working_threads++;
    for (int64_t number; !(is_helper && working_threads > threads_) && (number = next_++) < count_; done_++) {
      try {
        task_(number);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
    working_threads--;
  }

  // Spins until all tasks are done. What is left by now is shorter than a sleep and a wake would be.
  void wait() {
    while (done_ < count_) std::this_thread::yield();
    if (failed_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_, threads_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0}, done_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

class Helpers {
 public:
  // Has up to `count` helpers join the job. There are as many as the most that any job has wanted.
  void invite(const std::shared_ptr<Job>& job, int64_t count) {
    {
      const std::lock_guard lock(mutex_);
      for (; started_ < count; started_++) std::thread(&Helpers::serve, this).detach();
      invitations_.insert(invitations_.end(), count, job);
      waiting_ = invitations_.size();
    }
    for (int64_t n = 0; n < count; n++) invited_.notify_one();
  }

 private:
  void serve() {
    while (true) {
      // The next op usually follows within microseconds, and waking a thread takes tens of them.
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      while (!waiting_ && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [this] { return !invitations_.empty(); });
      const std::shared_ptr<Job> job = std::move(invitations_.front());
      invitations_.pop_front();
      waiting_ = invitations_.size();
      lock.unlock();
      job->work(true);
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Job>> invitations_;
  std::atomic<size_t> waiting_{0};  // their number, to be read without the lock
  int64_t started_ = 0;
};

}  // namespace

void Call::in_parallel(int64_t count, const std::function<void(int64_t)>& task) {
  static Helpers* const helpers = new Helpers;  // never freed, as its threads run until the process ends
  const auto job = std::make_shared<Job>(count, task, threads());
  if (const int64_t wanted = std::min(threads() - working_threads, count) - 1; wanted > 0) helpers->invite(job, wanted);
  job->work(false);
  job->wait();
}

}  // namespace squad_job
